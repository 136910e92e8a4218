#include "tidegate/offload/internal/plan/pass.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

constexpr size_t kNever = std::numeric_limits<size_t>::max();
// The limit on the storages' total size, so that no sum or multiple of sizes overflows.
constexpr Bytes kLargestTotal = 1024 * 1024_GiB;

absl::Status Check(const PlanRequest& request) {
  Bytes total;
  for (const Bytes size : request.storages) {
    total += size;
    if (size > kLargestTotal || total > kLargestTotal) {
      return absl::InvalidArgumentError(
          absl::StrCat("the storages add up to more than ", kLargestTotal));
    }
  }
  for (const Unit& unit : request.units) {
    for (const StorageId storage : unit.reads) TG_RETURN_IF_ERROR(CheckId(storage, request));
    for (const StorageId storage : unit.writes) TG_RETURN_IF_ERROR(CheckId(storage, request));
  }
  for (const UnitUse& use : request.order) TG_RETURN_IF_ERROR(CheckId(use.unit, request));
  for (const UnitId unit : request.held) TG_RETURN_IF_ERROR(CheckId(unit, request));
  for (const UnitId unit : request.occasional) TG_RETURN_IF_ERROR(CheckId(unit, request));
  return absl::OkStatus();
}

template <typename Visit>
void ForEachStorage(const Unit& unit, Visit visit) {
  for (const StorageId storage : unit.writes) visit(Index(storage), true);
  for (const StorageId storage : unit.reads) visit(Index(storage), false);
}

// Goes through the order step by step, and fills in a Pass.
class Walker {
 public:
  Walker(const PlanRequest& request, Pass& pass)
      : request_(request), pass_(pass), seen_(pass.storages.size()) {}

  void Step(const UnitUse& use) {
    const size_t step = pass_.steps.size();
    pass_.steps.emplace_back();
    std::erase_if(open_, [step](const auto& lease) { return lease.second <= step; });
    Bytes need;
    for (const auto& [outer, end] : open_) {
      // A leased storage cannot move, so it may straddle granules that nothing else can use.
      Add(outer, [&](Bytes bytes) { need += RoundUp(bytes, request_.granule) + request_.granule; });
    }
    Add(use.unit, [&](Bytes bytes) { need += bytes; });
    if (need > pass_.peak) {
      pass_.peak = need;
      pass_.peak_unit = use.unit;
    }
    open_.emplace_back(use.unit, step + std::min(use.steps, kNever - step));
  }

 private:
  // The latest step that used a storage.
  struct Seen {
    size_t step = kNever;
    // Whether the storage was written in the unbroken run of steps that ends at `step`.
    bool written = false;
  };

  // Adds the unit's storages to the current step, and calls `count` with the footprint of each that
  // is new to the step. A run of consecutive steps costs one load, and one write-back if it writes.
  template <typename Count>
  void Add(UnitId unit, Count count) {
    const size_t step = pass_.steps.size() - 1;
    ForEachStorage(request_.units[Index(unit)], [&](size_t index, bool written) {
      Pass::Storage& storage = pass_.storages[index];
      if (storage.held || storage.footprint == Bytes()) return;
      Seen& seen = seen_[index];
      if (seen.step == kNever) {
        storage.first_step = step;
        pass_.used += storage.footprint;
      }
      if (seen.step == kNever || seen.step + 1 < step) {
        ++storage.trips;
        seen.written = false;
      }
      if (written && !std::exchange(seen.written, true)) ++storage.trips;
      if (std::exchange(seen.step, step) == step) return;
      pass_.steps.back().push_back(static_cast<uint32_t>(index));
      count(storage.footprint);
    });
  }

  const PlanRequest& request_;
  Pass& pass_;
  std::vector<Seen> seen_;
  // The leases that are open, each with the step before which it closes.
  std::vector<std::pair<UnitId, size_t>> open_;
};

}  // namespace

absl::StatusOr<Pass> Pass::Of(const PlanRequest& request) {
  TG_RETURN_IF_ERROR(Check(request));
  Pass pass;
  for (const Bytes size : request.storages)
    pass.storages.push_back({Footprint(size, request.granule)});
  for (const UnitId unit : request.held) {
    ForEachStorage(request.units[Index(unit)],
                   [&](size_t index, bool) { pass.storages[index].held = true; });
  }
  Walker walker(request, pass);
  for (const UnitUse& use : OrderOf(request)) walker.Step(use);

  for (size_t index = 0; index < std::min(pass.storages.size(), request.incumbent.size()); ++index)
    pass.storages[index].incumbent = request.incumbent[index];
  std::vector<bool> counted(pass.storages.size());
  // Returns what the unit needs beside the storages that are held or in the order.
  const auto add_occasional = [&](const Unit& unit) {
    Bytes need;
    ForEachStorage(unit, [&](size_t index, bool) {
      const Storage& storage = pass.storages[index];
      if (storage.held || storage.trips > 0) return;
      need += storage.footprint;
      if (!counted[index]) pass.occasional += storage.footprint;
      counted[index] = true;
    });
    return need;
  };
  for (const UnitId unit : request.occasional) add_occasional(request.units[Index(unit)]);
  for (uint32_t unit = 0; unit < request.units.size(); ++unit) {
    if (!request.units[unit].on_demand) continue;
    const Bytes need = add_occasional(request.units[unit]);
    pass.on_demand = std::max(pass.on_demand, need);
    if (need <= pass.peak) continue;
    pass.peak = need;
    pass.peak_unit = UnitId{unit};
  }
  return pass;
}

Pass::Steps Pass::TwoLargestSteps(const std::vector<bool>& resident) const {
  Steps largest;
  for (const std::vector<uint32_t>& step : steps) {
    Bytes bytes;
    for (const uint32_t index : step)
      bytes += resident[index] ? Bytes() : storages[index].footprint;
    largest.second = std::clamp(bytes, largest.second, largest.first);
    largest.first = std::max(largest.first, bytes);
  }
  return largest;
}

std::vector<UnitUse> OrderOf(const PlanRequest& request) {
  if (!request.order.empty()) return request.order;
  std::vector<UnitUse> order;
  order.reserve(request.units.size());
  for (uint32_t unit = 0; unit < request.units.size(); ++unit) {
    if (!request.units[unit].on_demand) order.emplace_back(UnitId{unit});
  }
  return order;
}

absl::Status CheckId(StorageId storage, const PlanRequest& request) {
  if (Index(storage) < request.storages.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("there is no storage ", Index(storage)));
}

absl::Status CheckId(UnitId unit, const PlanRequest& request) {
  if (Index(unit) < request.units.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("there is no unit ", Index(unit)));
}

}  // namespace tidegate::internal
