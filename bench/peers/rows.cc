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
double PeakLiveMiB(const tools::AllocationList& trace) { return MiB(trace.peak_live.count()); }

double Total(const CallCounts& calls) {
  return static_cast<double>(std::accumulate(calls.begin(), calls.end(), uint64_t{0}));
}
double CallsOf(const CallCounts& calls, Call kind) {
  return static_cast<double>(calls[static_cast<size_t>(kind)]);
}

// Adds a row to the table that has the id of `table`, which joins the report if there is none.
void AddRow(Report& report, Table table, Table::Row row) {
  auto found = std::ranges::find(report.tables, table.id, &Table::id);
  if (found == report.tables.end()) found = report.tables.insert(found, std::move(table));
  found->rows.push_back(std::move(row));
}

// A table of nanoseconds or MiB, which are read as ratios between the allocators.
Table Compared(std::string id, std::string title) {
  return {std::move(id), std::move(title), 1, true};
}
// A table of counts or quotients, which are read as they are.
Table Counted(std::string id, std::string title) { return {std::move(id), std::move(title), 3}; }

// The median times for each piece of work. All take turns, so that a busy spell hits all alike.
std::vector<Figures> MedianTimes(Benchmark& benchmark, const std::vector<AllocatorSpec>& specs,
                                 const std::vector<Work>& works, int most_rounds = INT_MAX) {
  std::vector<std::map<std::string_view, std::vector<double>>> times(works.size());
  for (int round = 0; round < std::min(benchmark.rounds, most_rounds); ++round) {
    for (const AllocatorSpec& spec : specs) {
      for (size_t i = 0; i < works.size(); ++i) {
        times[i][spec.name].push_back(benchmark.runner.Nanoseconds(spec, works[i]));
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

Figures MedianTimes(Benchmark& benchmark, const Work& work) {
  return MedianTimes(benchmark, benchmark.runner.Specs(), {work})[0];
}

void Traces(Benchmark& benchmark, Report& report) {
  for (const auto& [name, trace] : benchmark.traces) {
    const Work work = Replay(trace);
    AddRow(report, Compared("traces", "On the default stream: allocate and free, ns"),
           {name, MedianTimes(benchmark, work)});
    if (benchmark.runner.gpu().has_value() || work.shape.streams > 1) continue;

    const auto blocks = static_cast<double>(CountSteps(work.passes[0], Step::Kind::kFree));
    Figures calls;
    for (const AllocatorSpec& spec : benchmark.runner.Specs()) {
      calls[spec.name] = Total(benchmark.runner.Use(spec, work).calls) / blocks;
    }
    AddRow(report, Counted("calls", "On the default stream: driver and runtime calls a block"),
           {name, calls});
  }
}

Figures Quotients(Figures figures, const Figures& divisors) {
  for (auto& [name, figure] : figures) figure /= divisors.at(name);
  return figures;
}

void OverLive(Benchmark& benchmark, Report& report) {
  for (const auto& [name, trace] : benchmark.traces) {
    const Work alone = Replay(trace);
    const Work crowded = OverLiveBlocks(alone, kOtherBlocks, false);
    AddRow(report, Compared("live", "Allocate and free over 100,000 other live blocks, ns"),
           {name, MedianTimes(benchmark, crowded)});
    // Only we run among holes: RMM walks all of them in each call, which would take minutes.
    const std::vector<Figures> ours =
        MedianTimes(benchmark, {kTidegate, kCppPool},
                    {alone, crowded, OverLiveBlocks(alone, kOtherBlocks, true)});
    AddRow(report, Counted("live_growth", "That time, over the time without those blocks"),
           {name, Quotients(ours[1], ours[0])});
    AddRow(report, Counted("holes_growth", "The same with a hole after each of those blocks"),
           {name, Quotients(ours[2], ours[0])});
  }
}

void Random(Benchmark& benchmark, Report& report) {
  for (const size_t live : {100, 1000, 10'000, 100'000}) {
    // Among the most blocks, each of RMM's turns takes seconds.
    const Figures time = MedianTimes(benchmark, benchmark.runner.Specs(), {RandomFrees(live)},
                                     live > 10'000 ? 3 : INT_MAX)[0];
    AddRow(report,
           Compared("random", "Free a random block and allocate another, by live blocks, ns"),
           {absl::StrCat(live), time});
  }
}

void Threads(Benchmark& benchmark, Report& report) {
  for (const auto& [name, trace] : benchmark.traces) {
    const std::vector<Figures> times =
        MedianTimes(benchmark, benchmark.runner.Specs(), {Replay(trace, 1), Replay(trace, 2)});
    AddRow(report, Compared("one_thread", "One thread: allocate and free, ns"), {name, times[0]});
    AddRow(report,
           Compared("two_threads", "Two threads with a stream each: allocate and free, ns in each"),
           {name, times[1]});
  }
}

void CountCallsWithLag(Benchmark& benchmark, const NamedTrace& named, const Work& work,
                       Report& report) {
  const std::string& name = named.name;
  const auto shared = static_cast<double>(CountSteps(work.passes[0], Step::Kind::kShare));
  Work off_default = work;
  off_default.shape.on_default_stream = false;
  // NOLINTNEXTLINE(readability-isolate-declaration)
  Figures all, events, waits, packing, edges, other_edges;
  for (const AllocatorSpec& spec : benchmark.runner.Specs()) {
    const Usage usage = benchmark.runner.Use(spec, work);
    all[spec.name] = Total(usage.calls) / shared;
    waits[spec.name] = CallsOf(usage.calls, Call::kWait) / shared;
    events[spec.name] = CallsOf(usage.calls, Call::kEvent) / shared + waits[spec.name];
    packing[spec.name] = PeakLiveMiB(named.trace) / MiB(usage.peak_reserved);
    edges[spec.name] = Total(usage.calls_for_edges) / shared;
    other_edges[spec.name] =
        Total(benchmark.runner.Use(spec, off_default).calls_for_edges) / shared;
  }
  AddRow(report,
         Counted("lag_calls",
                 "Second stream: a pass's calls of any kind, edges aside, over its shared blocks"),
         {name, all});
  AddRow(report, Counted("lag_events", "Second stream: of those, the calls on events"),
         {name, events});
  AddRow(report, Counted("lag_waits", "Second stream: of those, waits that hold a stream up"),
         {name, waits});
  AddRow(report, Counted("lag_packing", "Second stream: peak live over peak reserved"),
         {name, packing});
  AddRow(report,
         Counted("default_edges",
                 "Calls for an edge from the default stream (Pool from C++: SyncManager::Wait)"),
         {name, edges});
  AddRow(report, Counted("other_edges", "The same from an ordinary stream"), {name, other_edges});
}

// Says how the second stream behaves. A real stream cannot be made to lag by operations.
std::string_view SecondStream(const Benchmark& benchmark) {
  return benchmark.runner.gpu().has_value() ? "a second stream that is idle"
                                            : "a second stream that lags 200 operations";
}

void Streams(Benchmark& benchmark, Report& report) {
  const std::string title = absl::StrCat("A tenth of the blocks also on ", SecondStream(benchmark),
                                         ": allocate and free, ns");
  for (const NamedTrace& named : benchmark.traces) {
    const Work work = ReplayWithLaggingStream(named.trace, kLag, /*one_in=*/10);
    AddRow(report, Compared("lag_time", title), {named.name, MedianTimes(benchmark, work)});
    // A real driver does not count its calls.
    if (!benchmark.runner.gpu().has_value()) CountCallsWithLag(benchmark, named, work, report);
  }
}

void AllShared(Benchmark& benchmark, Report& report) {
  const std::string title =
      absl::StrCat("Every block also on ", SecondStream(benchmark), ": allocate and free, ns");
  for (const auto& [name, trace] : benchmark.traces) {
    const Work work = ReplayWithLaggingStream(trace, kLag, /*one_in=*/1);
    AddRow(report, Compared("shared_time", title), {name, MedianTimes(benchmark, work)});
  }
}

void Reserved(Benchmark& benchmark, Report& report) {
  for (const auto& [name, trace] : benchmark.traces) {
    const Work work = Replay(trace);
    Figures reserved;
    Figures packing;
    for (const AllocatorSpec& spec : benchmark.runner.Specs()) {
      reserved[spec.name] = MiB(benchmark.runner.Use(spec, work).peak_reserved);
      packing[spec.name] = PeakLiveMiB(trace) / reserved[spec.name];
    }
    AddRow(report,
           Compared("reserved", "Peak reserved in three passes (RMM: high-water mark), MiB"),
           {name, reserved});
    AddRow(report, Counted("packing", "Peak live over peak reserved"), {name, packing});
  }
}

void Grow(Benchmark& benchmark, Report& report) {
  if (benchmark.runner.gpu().has_value()) return;  // A real driver does not count its calls.
  for (const size_t size : {4 * kMiB, 16 * kMiB, size_t{50'000'000}, 256 * kMiB}) {
    Figures created;
    for (const AllocatorSpec& spec : {kTidegate, kExpandable, kCppPool}) {
      if (const auto calls = benchmark.runner.RunWithin(spec, Growth(size, 1024 * kMiB), {}))
        created[spec.name] = CallsOf(*calls, Call::kCreate);
    }
    AddRow(report,
           {"growth", "Physical allocations for a GiB with no budget, by the blocks' size", 0},
           {absl::StrCat(Bytes(size)), created});
  }
}

// In whole MiB, by bisection: the work fits in the result, and not in 1 MiB less.
size_t SmallestBudget(TrialRunner& runner, const AllocatorSpec& spec, const Work& work,
                      Bytes live) {
  const auto fits = [&](size_t mib) {
    return runner.RunWithin(spec, work, mib * kMiB).has_value();
  };
  size_t too_small = (live.count() - 1) / kMiB;
  size_t enough = too_small + 1;
  for (size_t step = 2; !fits(enough); step *= 4) {
    if (enough * kMiB > tools::AllocationList::kMaxLive.count())
      Die(absl::StrCat("the trace does not fit in the device with ", spec.name));
    too_small = std::exchange(enough, enough + step);
  }
  while (enough - too_small > 1) {
    const size_t middle = std::midpoint(too_small, enough);
    (fits(middle) ? enough : too_small) = middle;
  }
  return enough * kMiB;
}

void Budgets(Benchmark& benchmark, Report& report) {
  std::vector<NamedTrace> traces = benchmark.traces;
  traces.push_back({"needs_unmapping", TraceThatNeedsUnmapping()});
  for (const auto& [name, trace] : traces) {
    const Work work = Replay(trace);
    Figures budgets;
    Figures over_live;
    Figures unmaps;
    for (const AllocatorSpec& spec : benchmark.runner.Specs()) {
      if (!spec.takes_budget) continue;
      const size_t budget = SmallestBudget(benchmark.runner, spec, work, trace.peak_live);
      budgets[spec.name] = MiB(budget);
      over_live[spec.name] = MiB(budget) / PeakLiveMiB(trace);
      if (benchmark.runner.gpu().has_value()) continue;
      if (const auto calls = benchmark.runner.RunWithin(spec, work, budget))
        unmaps[spec.name] = CallsOf(*calls, Call::kUnmap);
    }
    AddRow(report, Compared("budget", "Smallest budget in which the trace completes, MiB"),
           {name, budgets});
    AddRow(report, Counted("budget_over_live", "That budget over the trace's peak of live bytes"),
           {name, over_live});
    if (!unmaps.empty()) {
      AddRow(report, {"unmaps", "Driver calls that give memory back, in that budget", 0},
             {name, unmaps});
    }
  }
}

}  // namespace

std::span<const Experiment> Experiments() {
  static constexpr auto kAll = std::to_array<Experiment>({
      {"traces", "The time and the driver calls of each trace, on the default stream", Traces},
      {"live", "That time over 100,000 other live blocks", OverLive},
      {"random", "Random frees among 100 to 100,000 live blocks", Random},
      {"threads", "Each trace on one thread and on two", Threads},
      {"streams", "A second stream that lags, and the calls for a dependency edge", Streams},
      {"shared", "The same time with every block on that stream", AllShared},
      {"reserved", "Peak reserved memory with no budget", Reserved},
      {"growth", "The physical allocations that growing by a GiB takes", Grow},
      {"budget", "The smallest budget in which each trace completes", Budgets},
  });
  return kAll;
}

}  // namespace tidegate::peers
