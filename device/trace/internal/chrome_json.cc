// Chrome's trace format has only processes and threads. So the host and each device become a
// process, and each track becomes a thread. A viewer drops spans that overlap without nesting, so a
// track with such spans becomes several threads.

#include "tidegate/device/trace/internal/chrome_json.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"

namespace tidegate::internal::trace {
namespace {

// These names are in the order of Span::Kind.
constexpr auto kCategories = std::to_array<std::string_view>(
    {"label", "copy", "fill", "kernel", "function", "event", "wait"});

std::string Text(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string Microseconds(Nanoseconds time) {
  return absl::StrFormat("%d.%03d", time / 1000, time % 1000);
}

int ProcessOf(std::optional<int> device) { return device ? *device + 2 : 1; }

class Writer {
 public:
  Writer(const History& history, TextSink sink) : history_(history), sink_(sink) {}

  absl::Status Write() {
    Slices();
    Counters();
    if (history_.stopped) {
      Emit("i", 1, 0, absl::ToInt64Nanoseconds(*history_.stopped),
           R"("s":"g","name":"the tracer reached its limit")");
    }
    for (const int process : processes_) {
      Name("process_name", process, 0,
           process == 1 ? "host" : absl::StrCat("device ", process - 2));
    }
    absl::StrAppend(&text_, "\n],\"displayTimeUnit\":\"ms\",\"otherData\":{\"truncated\":",
                    history_.stopped ? "true" : "false", "}}\n");
    Flush();
    return status_;
  }

 private:
  struct Slice {
    SpanId id = 0;
    Nanoseconds begin = 0;
    Nanoseconds end = 0;
  };
  struct Lane {
    int thread = 0;
    // The ends of the slices that are open, outermost first.
    std::vector<Nanoseconds> open;
  };
  struct SliceLocation {
    int process = 0;
    int thread = 0;
    // A time at which this is the innermost slice of its thread. An arrow finds its slice by such a
    // time.
    Nanoseconds last = 0;
  };

  // A span that has not begun is left out, and one that has not ended is drawn up to the present.
  std::vector<Slice> SlicesInOrder() const {
    std::vector<bool> awaited(history_.spans.size());
    for (const Span& span : history_.spans) {
      if (span.cause) awaited[*span.cause] = true;
    }
    std::vector<Slice> slices;
    for (SpanId id = 0; id < history_.spans.size(); ++id) {
      const Span& span = history_.spans[id];
      const bool record = span.kind == Span::Kind::kRecord;
      const Nanoseconds begin = record ? span.end : span.begin;
      if (begin == kNotYet || (record && !awaited[id])) continue;
      const Nanoseconds end = span.end == kNotYet ? history_.now : span.end;
      slices.push_back({id, begin, std::max(end, begin + 2)});
    }
    std::ranges::sort(slices, {}, [](const Slice& s) { return std::tuple(s.begin, -s.end, s.id); });
    return slices;
  }

  int ThreadFor(const Slice& slice, const Track& track, std::vector<Lane>& lanes) {
    for (Lane& lane : lanes) {
      while (!lane.open.empty() && lane.open.back() <= slice.begin) lane.open.pop_back();
      if (!lane.open.empty() && lane.open.back() < slice.end) continue;
      lane.open.push_back(slice.end);
      return lane.thread;
    }
    lanes.push_back({next_thread_++, {slice.end}});
    Name("thread_name", ProcessOf(track.device), lanes.back().thread,
         lanes.size() == 1 ? std::string(track.name)
                           : absl::StrCat(track.name, " (", lanes.size(), ")"));
    return lanes.back().thread;
  }

  void Slices() {
    const std::vector<Slice> slices = SlicesInOrder();
    std::vector<std::vector<Lane>> lanes(history_.tracks.size());
    std::vector<SliceLocation> locations(history_.spans.size());
    for (const Slice& slice : slices) {
      const Span& span = history_.spans[slice.id];
      const Track& track = history_.tracks[span.track];
      const SliceLocation place = {ProcessOf(track.device),
                                   ThreadFor(slice, track, lanes[span.track]), slice.end - 1};
      if (span.end != kNotYet && !span.untimed) locations[slice.id] = place;
      std::string details = absl::StrFormat(R"("bytes":%d)", span.size.count());
      if (span.size == 0_B) details.clear();
      for (const auto& [holds, name] :
           {std::pair(span.untimed, "untimed"), std::pair(span.end == kNotYet, "unfinished")}) {
        if (holds) absl::StrAppend(&details, details.empty() ? "\"" : ",\"", name, "\":true");
      }
      Emit("X", place.process, place.thread, slice.begin,
           absl::StrFormat(R"("dur":%s,"cat":"%s","name":%s,"args":{%s})",
                           Microseconds(slice.end - slice.begin),
                           kCategories[static_cast<size_t>(span.kind)], Text(span.label), details));
    }
    for (const Slice& slice : slices) {
      const std::optional<SpanId> cause = history_.spans[slice.id].cause;
      if (cause) Arrow(slice.id, locations[*cause], locations[slice.id]);
    }
  }

  void Arrow(SpanId id, const SliceLocation& from, const SliceLocation& to) {
    if (from.thread == 0 || to.thread == 0 || from.last > to.last) return;
    const std::string common = absl::StrFormat(R"("cat":"wait","name":"wait","id":%d)", id + 1);
    // Perfetto points an arrow at whichever slice begins later, and a wait begins before its cause.
    Emit("X", to.process, to.thread, to.last - 1, R"("dur":0.002,"cat":"event","name":"resume")");
    Emit("s", from.process, from.thread, from.last, common);
    Emit("f", to.process, to.thread, to.last, absl::StrCat(common, R"(,"bp":"e")"));
  }

  void Counters() {
    using What = MemoryEvent::What;
    struct Levels {
      int64_t live = 0;
      int64_t pending = 0;
      int64_t reserved = 0;
      std::map<std::string_view, int64_t> by_kind;
    };
    absl::flat_hash_map<int, Levels> all;
    for (const MemoryEvent& event : history_.memory) {
      Levels& levels = all[ProcessOf(event.device)];
      const auto size = static_cast<int64_t>(event.size.count());
      const auto is = [&](What what) { return event.what == what ? size : 0; };
      levels.live += is(What::kAllocated) - is(What::kFreeRequested);
      levels.pending += is(What::kFreeRequested) - is(What::kFreeCompleted);
      levels.reserved += is(What::kMapped) + is(What::kSegmentAllocated) - is(What::kUnmapped) -
                         is(What::kSegmentFreed);
      Emit("C", ProcessOf(event.device), 0, absl::ToInt64Nanoseconds(event.time - history_.origin),
           absl::StrFormat(R"("name":"%s","args":{"live":%d,"pending":%d,"reserved":%d})",
                           event.device ? "device bytes" : "pinned bytes", levels.live,
                           levels.pending, levels.reserved));
      if (!event.classified || event.what == What::kFreeCompleted) continue;
      levels.by_kind[event.label] += is(What::kAllocated) - is(What::kFreeRequested);
      const std::string kinds = absl::StrJoin(levels.by_kind, ",", [](std::string* to, auto kind) {
        absl::StrAppend(to, Text(kind.first), ":", kind.second);
      });
      Emit("C", ProcessOf(event.device), 0, absl::ToInt64Nanoseconds(event.time - history_.origin),
           absl::StrFormat(R"("name":"bytes by kind","args":{%s})", kinds));
    }
  }

  void Name(std::string_view what, int process, int thread, std::string_view name) {
    Emit("M", process, thread, 0,
         absl::StrFormat(R"("name":"%s","args":{"name":%s})", what, Text(name)));
  }

  void Emit(std::string_view phase, int process, int thread, Nanoseconds time,
            std::string_view fields) {
    if (!processes_.contains(process)) processes_.insert(process);
    absl::StrAppendFormat(&text_, "%s\n{\"ph\":\"%s\",\"pid\":%d,\"tid\":%d,\"ts\":%s,%s}",
                          std::exchange(separator_, ","), phase, process, thread,
                          Microseconds(time), fields);
    if (Bytes(text_.size()) >= 1_MiB) Flush();
  }

  void Flush() {
    if (status_.ok()) status_ = sink_(text_);
    text_.clear();
  }

  const History& history_;
  const TextSink sink_;
  absl::Status status_;
  std::string text_ = R"({"traceEvents":[)";
  std::string_view separator_;
  absl::btree_set<int> processes_ = {1};
  // Thread numbers start above every process number, because a viewer takes a thread with its
  // process's number for the main thread.
  int next_thread_ = 10'000;
};

}  // namespace

absl::Status WriteChromeJson(const History& history, TextSink sink) {
  return Writer(history, sink).Write();
}

}  // namespace tidegate::internal::trace
