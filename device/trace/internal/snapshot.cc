#include "tidegate/device/trace/internal/snapshot.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "tidegate/device/trace/internal/memory_map.h"
#include "tidegate/device/trace/internal/pickle_writer.h"

namespace tidegate::internal {
namespace {

using What = MemoryEvent::What;
using History = std::vector<MemoryEvent>;

bool IsOfBlock(const MemoryEvent& event) {
  return event.what == What::kAllocated || event.what == What::kFreeRequested ||
         event.what == What::kFreeCompleted;
}

// The viewer fails on a block that is not inside one segment, so segments are added where needed. A
// block of the pinned arena may span several pinned chunks, or not be pinned at all.
History WithEveryBlockInASegment(const History& history) {
  History whole;
  MemoryMap segments;
  for (MemoryEvent event : history) {
    if (!event.device && event.what == What::kSegmentAllocated) event.what = What::kMapped;
    if (!event.device && event.what == What::kSegmentFreed) event.what = What::kUnmapped;
    if (event.what == What::kAllocated || event.what == What::kMapped) {
      for (const MemoryEvent& map : segments.MapsMissingFor(event))
        segments.Apply(whole.emplace_back(map));
    }
    if (event.what == What::kMapped) continue;
    whole.push_back(event);
    if (!IsOfBlock(event)) segments.Apply(event);
  }
  return whole;
}

std::string_view ActionOf(What what) {
  switch (what) {
    case What::kAllocated:
      return "alloc";
    case What::kFreeRequested:
      return "free_requested";
    case What::kFreeCompleted:
      return "free_completed";
    case What::kMapped:
      return "segment_map";
    case What::kUnmapped:
      return "segment_unmap";
    case What::kSegmentAllocated:
      return "segment_alloc";
    case What::kSegmentFreed:
      return "segment_free";
  }
  return {};
}

// PyTorch's docstring names this state "active_awaiting_free", but its code and the viewer use the
// name below.
std::string_view StateOf(const MemoryMap::Block& block) {
  if (block.allocation == nullptr) return "inactive";
  return block.free_requested ? "active_pending_free" : "active_allocated";
}

void WriteFrame(PickleWriter& out, std::string_view file, uint32_t line, std::string_view name) {
  out.Item([&] {
    out.Dict([&] {
      out.Field("filename", file);
      out.Field("line", line);
      out.Field("name", name);
    });
  });
}

// The viewer hides a frame whose name holds a word such as "_start", so the label is given twice.
void WriteOrigin(PickleWriter& out, const MemoryEvent& event) {
  const std::source_location& where = event.where;
  const std::string key = absl::StrCat(where.file_name(), ":", where.line(), ":",
                                       where.function_name(), "\n", event.label);
  const auto frames = [&] {
    if (!event.label.empty()) WriteFrame(out, "label", 0, event.label);
    if (where.line() != 0) WriteFrame(out, where.file_name(), where.line(), where.function_name());
  };
  out.Field("frames", [&] { out.Shared(key, [&] { out.List(frames); }); });
  out.Field("user_metadata", event.label);
}

void WriteEvent(PickleWriter& out, const MemoryEvent& event) {
  out.Dict([&] {
    out.Field("action", ActionOf(event.what));
    out.Field("addr", event.address);
    out.Field("size", event.size.count());
    // Our segments serve every stream. They all get the same one, because the viewer joins two
    // segments only if their streams match.
    out.Field("stream", IsOfBlock(event) ? event.stream : 0);
    out.Field("time_us", absl::ToInt64Microseconds(event.time));
    WriteOrigin(out, event);
  });
}

void WriteBlock(PickleWriter& out, const MemoryMap::Block& block) {
  out.Dict([&] {
    out.Field("address", block.address);
    out.Field("size", block.size);
    out.Field("requested_size", block.size);
    out.Field("state", StateOf(block));
    WriteOrigin(out, block.allocation == nullptr ? MemoryEvent{} : *block.allocation);
  });
}

void WriteSegment(PickleWriter& out, size_t device, const MemoryMap::Segment& segment) {
  uint64_t active = 0;
  uint64_t allocated = 0;
  for (const MemoryMap::Block& block : segment.blocks) {
    if (block.allocation == nullptr) continue;
    active += block.size;
    if (!block.free_requested) allocated += block.size;
  }
  const auto blocks = [&] {
    for (const auto& block : segment.blocks) out.Item([&] { WriteBlock(out, block); });
  };
  out.Dict([&] {
    out.Field("device", device);
    out.Field("address", segment.address);
    out.Field("total_size", segment.size);
    out.Field("allocated_size", allocated);
    out.Field("active_size", active);
    out.Field("requested_size", active);
    out.Field("stream", uint64_t{0});
    out.Field("segment_type", "large");
    out.Field("segment_pool_id", [&] { out.Pair(0, 0); });
    out.Field("blocks", [&] { out.List(blocks); });
  });
}

void WriteSegments(PickleWriter& out, const std::vector<History>& histories) {
  for (size_t device = 0; device < histories.size(); ++device) {
    MemoryMap map;
    for (const MemoryEvent& event : histories[device]) map.Apply(event);
    for (const MemoryMap::Segment& segment : map.Segments()) {
      out.Item([&] { WriteSegment(out, device, segment); });
    }
  }
}

void WriteHistory(PickleWriter& out, const History& history) {
  out.List([&] {
    for (const MemoryEvent& event : history) out.Item([&] { WriteEvent(out, event); });
  });
}

}  // namespace

std::string SnapshotOf(std::span<const MemoryEvent> events) {
  // The viewer opens on device 0, so the snapshot always has that device.
  int devices = 1;
  for (const MemoryEvent& event : events) devices = std::max(devices, event.device.value_or(0) + 1);
  const bool has_pinned = std::ranges::any_of(events, [](const auto& e) { return !e.device; });
  std::vector<History> histories(devices + (has_pinned ? 1 : 0));
  for (const MemoryEvent& event : events)
    histories[event.device.value_or(devices)].push_back(event);
  for (History& history : histories) history = WithEveryBlockInASegment(history);

  PickleWriter out;
  const auto traces = [&] {
    for (const History& history : histories) out.Item([&] { WriteHistory(out, history); });
  };
  const auto settings = [&] {
    out.Field("allocator", "tidegate");
    if (has_pinned) out.Field("pinned_host_device", devices);
  };
  out.Dict([&] {
    out.Field("segments", [&] { out.List([&] { WriteSegments(out, histories); }); });
    out.Field("device_traces", [&] { out.List(traces); });
    out.Field("allocator_settings", [&] { out.Dict(settings); });
  });
  return std::move(out).Finish();
}

}  // namespace tidegate::internal
