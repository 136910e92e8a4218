#include "tidegate/tools/replay/snapshot/convert.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/replay/snapshot/lifetimes.h"
#include "tidegate/tools/replay/snapshot/pickle.h"

namespace tidegate::tools {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

constexpr auto kKeys = std::to_array<std::string_view>(
    {"action", "addr", "size", "stream", "address", "allocator_settings", "blocks", "device",
     "device_traces", "history", "pinned_host_device", "real_size", "requested_size", "segments",
     "state", "total_size"});

constexpr size_t kMaxDevices = 1024;
// The least that an entry takes in the pickle, unless its whole list is repeated by reference.
constexpr size_t kBytesPerEntry = 2;

struct Device {
  Lifetimes lifetimes;
  size_t failed_allocations = 0;
  bool has_history = false;
  // The history gives only changes in what is reserved, and the segments give where they end.
  // A double cannot overflow here, and is exact up to 8 PiB.
  double growth = 0;
  double peak_growth = 0;
  double reserved_at_end = 0;
};

class Converter {
 public:
  Converter(const Pickle& pickle, size_t max_entries)
      : pickle_(pickle), entries_left_(max_entries) {}

  absl::StatusOr<AllocationList> Convert(std::optional<int> device) && {
    const Value root = pickle_.root();
    const std::optional<Value> histories = pickle_.Find(root, "device_traces");
    // The oldest layout, and that of memory_snapshot(), is the list of segments alone.
    const std::optional<Value> segments =
        root.kind == Kind::kList ? root : pickle_.Find(root, "segments");
    if (!histories && !segments) {
      return absl::InvalidArgumentError(
          "this pickle is not a memory snapshot: it has no \"segments\" and no \"device_traces\". "
          "Save one with torch.cuda.memory._dump_snapshot().");
    }
    size_t number = 0;
    TG_RETURN_IF_ERROR(ForEach("device_traces", histories, [&](Value history) -> absl::Status {
      TG_ASSIGN_OR_RETURN(Device* const owner, DeviceAt(number++));
      return ForEach("", history, [&](Value entry) { return ReadEntry(entry, *owner); });
    }));
    TG_RETURN_IF_ERROR(ForEach("segments", segments, [&](Value s) { return ReadSegment(s); }));
    return Choose(device);
  }

 private:
  // Calls `read` on each item of a list. An error is prefixed by its place, such as
  // "segments[2]: blocks[0]".
  absl::Status ForEach(std::string_view name, std::optional<Value> list,
                       absl::FunctionRef<absl::Status(Value)> read) {
    if (!list) return absl::OkStatus();
    if (list->kind != Kind::kList) {
      return absl::InvalidArgumentError(absl::StrCat(name.empty() ? "it" : name, " is not a list"));
    }
    const std::span<const Value> items = pickle_.Items(*list);
    if (items.size() > entries_left_) {
      return absl::InvalidArgumentError(
          "the pickle repeats lists by reference, into more entries than its size could hold");
    }
    entries_left_ -= items.size();
    for (size_t i = 0; i < items.size(); ++i) {
      if (const absl::Status status = read(items[i]); !status.ok()) {
        return WithContext(
            status, name.empty() ? absl::StrCat("entry ", i) : absl::StrCat(name, "[", i, "]"));
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Value> Field(Value dict, std::string_view key) const {
    if (const std::optional<Value> value = pickle_.Find(dict, key)) return *value;
    return absl::InvalidArgumentError(dict.kind == Kind::kDict
                                          ? absl::StrCat("\"", key, "\" is missing")
                                          : "it is not a dictionary");
  }

  absl::StatusOr<std::string_view> Text(Value dict, std::string_view key) const {
    TG_ASSIGN_OR_RETURN(const Value value, Field(dict, key));
    if (value.kind == Kind::kText) return pickle_.Text(value);
    return absl::InvalidArgumentError(absl::StrCat("\"", key, "\" is not text"));
  }

  absl::StatusOr<uint64_t> Number(Value dict, std::string_view key,
                                  std::optional<uint64_t> if_absent = std::nullopt) const {
    if (if_absent && !pickle_.Find(dict, key)) return *if_absent;
    TG_ASSIGN_OR_RETURN(const Value value, Field(dict, key));
    // PyTorch casts pointers to signed integers.
    const bool is_pointer = key == "addr" || key == "address" || key == "stream";
    if (value.kind == Kind::kInteger || (is_pointer && value.kind == Kind::kNegative)) {
      return value.bits;
    }
    return absl::InvalidArgumentError(
        absl::StrCat("\"", key, "\" is not a whole number from 0 to 2^64 - 1"));
  }

  absl::StatusOr<Device*> DeviceAt(uint64_t number) {
    if (number < kMaxDevices) return &devices_[number];
    return absl::InvalidArgumentError(
        absl::StrCat("device ", number, " is past the limit of ", kMaxDevices, " devices"));
  }

  absl::Status ReadEntry(Value entry, Device& device) const {
    TG_ASSIGN_OR_RETURN(const std::string_view action, Text(entry, "action"));
    const bool grows = action == "segment_alloc" || action == "segment_map";
    if (grows || action == "segment_free" || action == "segment_unmap") {
      TG_ASSIGN_OR_RETURN(const uint64_t size, Number(entry, "size"));
      device.growth += static_cast<double>(size) * (grows ? 1 : -1);
      device.peak_growth = std::max(device.peak_growth, device.growth);
    }
    if (action == "oom") ++device.failed_allocations;
    // The other actions, of which PyTorch adds more over time, say nothing of blocks.
    if (action != "alloc" && action != "free_requested" && action != "free_completed") {
      return absl::OkStatus();
    }
    Lifetimes::Block block;
    TG_ASSIGN_OR_RETURN(block.address, Number(entry, "addr"));
    TG_ASSIGN_OR_RETURN(block.size, Number(entry, "size"));
    TG_ASSIGN_OR_RETURN(block.stream, Number(entry, "stream", 0));
    device.has_history = true;
    if (action == "alloc") {
      device.lifetimes.Allocate(block);
    } else if (action == "free_requested") {
      device.lifetimes.RequestFree(block);
    } else {
      device.lifetimes.CompleteFree(block);
    }
    return absl::OkStatus();
  }

  // Older layouts keep the requested size in the block's history, or not at all.
  absl::StatusOr<uint64_t> RequestedSize(Value block, uint64_t size) const {
    const auto history = pickle_.Items(pickle_.Find(block, "history").value_or(Value{}));
    if (!history.empty()) {
      TG_ASSIGN_OR_RETURN(size, Number(history.front(), "real_size", size));
    }
    return Number(block, "requested_size", size);
  }

  absl::Status ReadSegment(Value segment) {
    TG_ASSIGN_OR_RETURN(const Value blocks, Field(segment, "blocks"));
    TG_ASSIGN_OR_RETURN(uint64_t address, Number(segment, "address"));
    TG_ASSIGN_OR_RETURN(const uint64_t total_size, Number(segment, "total_size"));
    TG_ASSIGN_OR_RETURN(const uint64_t stream, Number(segment, "stream", 0));
    TG_ASSIGN_OR_RETURN(const uint64_t number, Number(segment, "device", 0));
    TG_ASSIGN_OR_RETURN(Device* const device, DeviceAt(number));
    device->reserved_at_end += static_cast<double>(total_size);
    return ForEach("blocks", blocks, [&](Value block) -> absl::Status {
      TG_ASSIGN_OR_RETURN(const std::string_view state, Text(block, "state"));
      TG_ASSIGN_OR_RETURN(const uint64_t size, Number(block, "size"));
      TG_ASSIGN_OR_RETURN(address, Number(block, "address", address));
      if (state.starts_with("active")) {
        TG_ASSIGN_OR_RETURN(const uint64_t requested, RequestedSize(block, size));
        device->lifetimes.Remain({.address = address, .size = requested, .stream = stream});
      }
      address += size;
      return absl::OkStatus();
    });
  }

  // Picks a device, and builds its list.
  absl::StatusOr<AllocationList> Choose(std::optional<int> wanted) {
    std::vector<size_t> used;
    for (const auto& [number, device] : devices_) {
      if (device.lifetimes.blocks() > 0) used.push_back(number);
    }
    if (used.empty()) {
      return absl::InvalidArgumentError(
          "the snapshot holds no blocks. Call torch.cuda.memory._record_memory_history() before "
          "the work, and _dump_snapshot() after it.");
    }
    // Our own snapshots show the pinned arena as a device, which is the last choice.
    const Value settings = pickle_.Find(pickle_.root(), "allocator_settings").value_or(Value{});
    TG_ASSIGN_OR_RETURN(const uint64_t pinned, Number(settings, "pinned_host_device", kMaxDevices));
    const size_t chosen = wanted ? *wanted : std::ranges::max(used, {}, [&](size_t number) {
      return number == pinned ? 0 : devices_[number].lifetimes.blocks();
    });
    if (std::erase(used, chosen) == 0) {
      return absl::InvalidArgumentError(absl::StrCat("the snapshot has no blocks on device ",
                                                     chosen, ", only on ",
                                                     absl::StrJoin(used, ", ")));
    }
    const Device& device = devices_[chosen];
    const double peak =
        device.peak_growth + std::max<double>(device.reserved_at_end - device.growth, 0);
    AllocationListBuilder builder;
    builder.list().failed_allocations = device.failed_allocations;
    builder.list().snapshot = SnapshotFacts{
        .device = chosen,
        .other_devices = std::move(used),
        .has_history = device.has_history,
        .earlier_blocks = device.lifetimes.blocks() - device.lifetimes.allocations(),
        .peak_reserved = Bytes(static_cast<uint64_t>(std::min<double>(peak, 0x1p62)))};
    TG_RETURN_IF_ERROR(
        WithContext(device.lifetimes.AddTo(builder), absl::StrCat("device ", chosen)));
    return std::move(builder).Build();
  }

  const Pickle& pickle_;
  size_t entries_left_;
  std::map<size_t, Device> devices_;
};

}  // namespace

absl::StatusOr<AllocationList> FromSnapshot(std::string_view pickle, std::optional<int> device) {
  // Stack traces are most of a snapshot.
  TG_ASSIGN_OR_RETURN(const Pickle data,
                      Pickle::Read(pickle, {.keys = kKeys, .bulky_key = "frames"}));
  return Converter(data, pickle.size() / kBytesPerEntry).Convert(device);
}

}  // namespace tidegate::tools
