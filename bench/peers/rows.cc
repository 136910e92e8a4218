#include "tidegate/bench/peers/rows.h"

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/bench/peers/must.h"
#include "tidegate/bench/peers/work.h"

namespace tidegate::peers {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kOtherBlocks = 100'000;
constexpr uint64_t kLag = 200;

double MiB(size_t bytes) { return static_cast<double>(bytes) / kMiB; }
double PeakLiveMiB(const tools::Trace& trace) { return MiB(trace.peak_live.count()); }
double Ours(const Figures& figures) { return figures.at(kOurs.name); }

double Total(const CallCounts& calls) {
  return static_cast<double>(std::accumulate(calls.begin(), calls.end(), uint64_t{0}));
}
double CallsOf(const CallCounts& calls, Call kind) {
  return static_cast<double>(calls[static_cast<size_t>(kind)]);
}

// Adds a row to the table `id`, which is made if it is new.
void AddRow(Report& report, const std::string& id, const std::string& title, int decimals,
            Table::Row row) {
  auto table = std::ranges::find(report.tables, id, &Table::id);
  if (table == report.tables.end()) table = report.tables.insert(table, {id, title, decimals});
  table->rows.push_back(std::move(row));
}

// The median times for each piece of work. All take turns, so that a busy spell hits all alike.
std::vector<Figures> Race(const Contest& contest, const std::vector<Entrant>& entrants,
                          const std::vector<Work>& works, int most_rounds = INT_MAX) {
  std::vector<std::map<std::string_view, std::vector<double>>> times(works.size());
  for (int round = 0; round < std::min(contest.rounds, most_rounds); ++round) {
    for (const Entrant& entrant : entrants) {
      for (size_t i = 0; i < works.size(); ++i) {
        times[i][entrant.name].push_back(contest.arena.Nanoseconds(entrant, works[i]));
      }
    }
  }
  std::vector<Figures> medians(works.size());
  for (size_t i = 0; i < works.size(); ++i) {
    for (auto& [name, samples] : times[i]) {
      std::ranges::sort(samples);
      medians[i][name] =
          std::midpoint(samples[(samples.size() - 1) / 2], samples[samples.size() / 2]);
    }
  }
  return medians;
}

Figures Race(const Contest& contest, const Work& work) {
  return Race(contest, contest.arena.Entrants(), {work})[0];
}

void Traces(const Contest& contest, Report& report) {
  for (const auto& [name, trace] : contest.traces) {
    const Figures time = Race(contest, Replay(trace));
    AddRow(report, "traces", "Allocate and free, ns", 1, {name, time});
    report.aims.push_back({"time over PyTorch's", name, Ours(time) / time.at(kPyTorch.name), 0.2});
    report.aims.push_back({"time over RMM's", name, Ours(time) / time.at(kRmm.name), 0.5});
  }
}

void OverLive(const Contest& contest, Report& report) {
  for (const auto& [name, trace] : contest.traces) {
    const Work alone = Replay(trace);
    const Work crowded = OverLiveBlocks(alone, kOtherBlocks, false);
    // Only we run among holes: RMM walks all of them in each call, which would take minutes.
    const std::vector<Figures> ours =
        Race(contest, {kOurs}, {alone, crowded, OverLiveBlocks(alone, kOtherBlocks, true)});
    AddRow(report, "live", "Allocate and free over 100,000 other live blocks, ns", 1,
           {name, Race(contest, crowded)});
    report.aims.push_back({"time over 100,000 other live blocks, over the time without them", name,
                           Ours(ours[1]) / Ours(ours[0]), 1.5});
    report.aims.push_back({"the same with a hole after each of those blocks", name,
                           Ours(ours[2]) / Ours(ours[0]), 1.5});
  }
}

void Random(const Contest& contest, Report& report) {
  for (const size_t live : {100, 1000, 10'000, 100'000}) {
    // Among the most blocks, each of RMM's turns takes seconds.
    const Figures time = Race(contest, contest.arena.Entrants(), {RandomFrees(live)},
                              live > 10'000 ? 3 : INT_MAX)[0];
    AddRow(report, "random", "Free a random block and allocate another, by live blocks, ns", 1,
           {absl::StrCat(live), time});
    if (live != 10'000) continue;
    for (const Entrant& peer : {kPyTorch, kRmm}) {
      report.aims.push_back({"time of random frees among 10,000 live blocks, over a peer's",
                             std::string(peer.name), Ours(time) / time.at(peer.name), 0.2});
    }
  }
}

void Threads(const Contest& contest, Report& report) {
  for (const auto& [name, trace] : contest.traces) {
    const std::vector<Figures> times =
        Race(contest, contest.arena.Entrants(), {Replay(trace, 1), Replay(trace, 2)});
    AddRow(report, "one_thread", "One thread: allocate and free, ns", 1, {name, times[0]});
    AddRow(report, "two_threads", "Two threads with a stream each: allocate and free, ns in each",
           1, {name, times[1]});
  }
}

void CountCallsOnOneStream(const Contest& contest, const NamedTrace& named, Report& report) {
  const Work work = Replay(named.trace);
  if (work.streams > 1) return;
  const auto blocks = static_cast<double>(CountSteps(work.passes[0], Step::Kind::kFree));
  Figures calls;
  for (const Entrant& entrant : contest.arena.Entrants()) {
    calls[entrant.name] = Total(contest.arena.Use(entrant, work).calls) / blocks;
  }
  AddRow(report, "calls", "One stream: driver calls a block", 3, {named.name, calls});
  report.aims.push_back({"driver calls a block, on one stream", named.name, Ours(calls), 0});
}

void CountCallsWithLag(const Contest& contest, const NamedTrace& named, const Work& work,
                       Report& report) {
  const std::string& name = named.name;
  const auto shared = static_cast<double>(CountSteps(work.passes[0], Step::Kind::kShare));
  Figures all, events, waits, edges, packing;  // NOLINT(readability-isolate-declaration)
  for (const Entrant& entrant : contest.arena.Entrants()) {
    const Usage usage = contest.arena.Use(entrant, work);
    all[entrant.name] = Total(usage.calls) / shared;
    waits[entrant.name] = CallsOf(usage.calls, Call::kWait) / shared;
    events[entrant.name] = CallsOf(usage.calls, Call::kEvent) / shared + waits[entrant.name];
    edges[entrant.name] = Total(usage.calls_for_edges) / shared;
    packing[entrant.name] = PeakLiveMiB(named.trace) / MiB(usage.peak_reserved);
  }
  AddRow(report, "lag_calls",
         "Second stream: a pass's driver calls, edges aside, over its shared blocks", 3,
         {name, all});
  AddRow(report, "lag_events", "Second stream: of those, the calls on events", 3, {name, events});
  AddRow(report, "lag_waits", "Second stream: of those, waits that hold a stream up", 3,
         {name, waits});
  AddRow(report, "lag_edges", "Second stream: driver calls for each dependency edge", 3,
         {name, edges});
  AddRow(report, "lag_packing", "Second stream: peak live over peak reserved", 3, {name, packing});
  report.aims.push_back({"calls on events for each block that a lagging stream used, edges aside",
                         name, Ours(events), 0.5});
  report.aims.push_back(
      {"the same with every other driver call, such as for the context", name, Ours(all), 0.5});
  report.aims.push_back(
      {"live over reserved with a lagging stream", name, Ours(packing), 0.65, true});
}

void Streams(const Contest& contest, Report& report) {
  // A real stream cannot be made to lag by operations, and a real driver does not count.
  const bool stand_in = !contest.arena.gpu().has_value();
  for (const NamedTrace& named : contest.traces) {
    const Work work = ReplayWithLaggingStream(named.trace, kLag);
    if (stand_in) CountCallsOnOneStream(contest, named, report);
    AddRow(report, "lag_time",
           absl::StrCat("A tenth of the blocks also on a second stream that ",
                        stand_in ? "lags 200 operations" : "is idle", ": allocate and free, ns"),
           1, {named.name, Race(contest, work)});
    if (stand_in) CountCallsWithLag(contest, named, work, report);
  }
}

void Reserved(const Contest& contest, Report& report) {
  constexpr double kGranuleMiB = 2;
  for (const auto& [name, trace] : contest.traces) {
    const Work work = Replay(trace);
    Figures reserved;
    Figures packing;
    for (const Entrant& entrant : contest.arena.Entrants()) {
      reserved[entrant.name] = MiB(contest.arena.Use(entrant, work).peak_reserved);
      packing[entrant.name] = PeakLiveMiB(trace) / reserved[entrant.name];
    }
    AddRow(report, "reserved", "Peak reserved in three passes (RMM: high-water mark), MiB", 1,
           {name, reserved});
    AddRow(report, "packing", "Peak live over peak reserved", 3, {name, packing});
    report.aims.push_back({"peak reserved MiB, against 1.01 x RMM's high-water mark + one granule",
                           name, Ours(reserved), 1.01 * reserved.at(kRmm.name) + kGranuleMiB});
  }
}

// In whole MiB, by bisection: the work fits in the result, and not in 1 MiB less.
size_t SmallestBudget(const Arena& arena, const Entrant& entrant, const Work& work, Bytes live) {
  const auto fits = [&](size_t mib) {
    return arena.RunWithin(entrant, work, mib * kMiB).has_value();
  };
  size_t too_small = (live.count() - 1) / kMiB;
  size_t enough = too_small + 1;
  for (size_t step = 2; !fits(enough); step *= 4) {
    if (enough * kMiB > tools::Trace::kMaxLive.count())
      Die(absl::StrCat("the trace does not fit in the device with ", entrant.name));
    too_small = std::exchange(enough, enough + step);
  }
  while (enough - too_small > 1) {
    const size_t middle = std::midpoint(too_small, enough);
    (fits(middle) ? enough : too_small) = middle;
  }
  return enough * kMiB;
}

void Budgets(const Contest& contest, Report& report) {
  std::vector<NamedTrace> traces = contest.traces;
  traces.push_back({"needs_unmapping", TraceThatNeedsUnmapping()});
  for (const auto& [name, trace] : traces) {
    const Work work = Replay(trace);
    Figures budgets;
    Figures unmaps;
    for (const Entrant& entrant : contest.arena.Entrants()) {
      if (!entrant.takes_budget) continue;
      const size_t budget = SmallestBudget(contest.arena, entrant, work, trace.peak_live);
      budgets[entrant.name] = MiB(budget);
      if (contest.arena.gpu().has_value()) continue;
      if (const auto calls = contest.arena.RunWithin(entrant, work, budget))
        unmaps[entrant.name] = CallsOf(*calls, Call::kUnmap);
    }
    AddRow(report, "budget", "Smallest budget in which the trace completes, MiB", 0,
           {name, budgets});
    if (!unmaps.empty()) {
      AddRow(report, "unmaps", "Driver calls that give memory back, in that budget", 0,
             {name, unmaps});
    }
    report.aims.push_back({"smallest budget in MiB, against 1.02 x peak live + 8 MiB", name,
                           Ours(budgets), 1.02 * PeakLiveMiB(trace) + 8});
  }
}

}  // namespace

std::span<const Experiment> Experiments() {
  static constexpr auto kAll = std::to_array<Experiment>({
      {"traces", "The time of each trace", Traces},
      {"live", "The same over 100,000 other live blocks", OverLive},
      {"random", "Random frees among 100 to 100,000 live blocks", Random},
      {"threads", "Each trace on one thread and on two", Threads},
      {"streams", "Driver calls, and a second stream that lags", Streams},
      {"reserved", "Peak reserved memory with no budget", Reserved},
      {"budget", "The smallest budget in which each trace completes", Budgets},
  });
  return kAll;
}

}  // namespace tidegate::peers
