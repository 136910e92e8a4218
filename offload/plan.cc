#include "tidegate/offload/plan.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/plan/pass.h"

namespace tidegate {
namespace {

using internal::Pass;

// Starting a transfer and learning of its end take about as long as moving this much more.
constexpr Bytes kTransferCost = 256_KiB;

// Storages that are first used in one step and move equally often. They stay or stream together.
struct Group {
  std::vector<uint32_t> storages;
  Bytes bytes;
  uint32_t trips = 0;
  bool incumbent = false;

  // Groups with a higher priority are kept resident first.
  std::pair<uint32_t, bool> priority() const { return {trips, incumbent}; }
};

// Chooses which groups stay resident within `capacity`.
class Planner {
 public:
  Planner(const Pass& pass, Bytes capacity) : pass_(pass), capacity_(capacity) {
    std::map<std::pair<size_t, uint32_t>, Group> by_first_use;
    for (uint32_t index = 0; index < pass.storages.size(); ++index) {
      const Pass::Storage& storage = pass.storages[index];
      if (storage.held || storage.trips == 0) continue;
      Group& group = by_first_use[{storage.first_step, storage.trips}];
      group.storages.push_back(index);
      group.bytes += storage.footprint;
      group.trips = storage.trips;
      group.incumbent = group.incumbent || storage.incumbent;
    }
    for (auto& [key, group] : by_first_use) groups_.push_back(std::move(group));
    std::ranges::stable_sort(groups_, std::greater(), &Group::priority);
  }

  // The plan in which only held storages are resident.
  Plan OnlyHeld() const {
    Plan plan;
    for (const Pass::Storage& storage : pass_.storages) {
      plan.resident.push_back(storage.held);
      if (storage.held) {
        plan.resident_bytes += storage.footprint;
      } else {
        plan.moved_per_pass += storage.footprint * storage.trips;
      }
    }
    return plan;
  }

  // Returns the plan whose transfers cost the least. An outlier, such as an embedding, can take
  // less memory if it is resident than it would add to the streaming area. A small group saves a
  // whole transfer for little memory. So a few thresholds are tried at each end, beyond which
  // groups are always resident.
  Plan Best() const {
    constexpr size_t kMostOutliers = 8;
    std::vector<Bytes> sizes;
    sizes.reserve(groups_.size());
    for (const Group& group : groups_) sizes.push_back(group.bytes);
    std::ranges::sort(sizes, std::greater());
    sizes.erase(std::ranges::unique(sizes).begin(), sizes.end());

    std::vector<Bytes> smalls = {Bytes()};
    for (const Bytes limit : {kTransferCost / 8, 2 * kTransferCost, 8 * kTransferCost}) {
      const auto small = std::ranges::lower_bound(sizes, limit, std::greater());
      if (small != sizes.begin() && small != sizes.end() && *small > smalls.back())
        smalls.push_back(*small);
    }
    sizes.resize(std::min(sizes.size(), kMostOutliers));
    sizes.insert(sizes.begin(), Bytes::Unlimited());
    sizes.emplace_back();

    std::optional<Plan> best;
    Bytes least;
    for (const Bytes small : smalls) {
      for (const Bytes outlier : sizes) {
        std::optional<Plan> plan = KeepingEnds(small, outlier);
        if (!plan || (best && CostOf(*plan) > least)) continue;
        least = CostOf(*plan);
        best = std::move(plan);
      }
    }
    return best ? *std::move(best) : OnlyHeld();
  }

 private:
  // Unset if that leaves too little room to stream the others.
  std::optional<Plan> KeepingEnds(Bytes small, Bytes outlier) const {
    Plan plan = OnlyHeld();
    for (const Group& group : groups_) {
      if (group.bytes <= small || group.bytes >= outlier) Keep(group, plan);
    }
    const Bytes taken =
        plan.resident_bytes + pass_.TwoLargestSteps(plan.resident).total() + pass_.on_demand;
    if (taken > capacity_) return std::nullopt;
    Fill(capacity_ - taken, plan);
    return plan;
  }

  Bytes CostOf(const Plan& plan) const {
    Bytes cost = plan.moved_per_pass;
    for (const Group& group : groups_) {
      if (!Kept(group, plan)) cost += kTransferCost * group.trips;
    }
    return cost;
  }

  static bool Kept(const Group& group, const Plan& plan) {
    return plan.resident[group.storages[0]];
  }

  static void Keep(const Group& group, Plan& plan) {
    for (const uint32_t storage : group.storages) plan.resident[storage] = true;
    plan.resident_bytes += group.bytes;
    plan.moved_per_pass -= group.bytes * group.trips;
  }

  // Spends `room` on more resident groups, those of the highest priority first.
  void Fill(Bytes room, Plan& plan) const {
    for (auto first = groups_.begin(); first != groups_.end();) {
      const auto last = std::find_if(first, groups_.end(), [&](const Group& next) {
        return next.priority() != first->priority();
      });
      Spread({first, last}, room, plan);
      first = last;
    }
  }

  // Spreads the resident groups evenly over the pass, as Bresenham's algorithm spreads the steps of
  // a line. So each load can overlap the compute of resident units.
  static void Spread(std::span<const Group> groups, Bytes& room, Plan& plan) {
    Bytes total;
    for (const Group& group : groups) total += Kept(group, plan) ? Bytes() : group.bytes;
    const auto share =
        static_cast<double>(room.count()) / static_cast<double>(std::max(total, 1_B).count());
    const auto keep_if_it_fits = [&](const Group& group) {
      if (Kept(group, plan) || group.bytes > room) return false;
      Keep(group, plan);
      room -= group.bytes;
      return true;
    };
    double credit = 0;
    for (const Group& group : groups) {
      if (Kept(group, plan)) continue;
      const auto bytes = static_cast<double>(group.bytes.count());
      credit += bytes * share;
      if (credit >= bytes / 2 && keep_if_it_fits(group)) credit -= bytes;
    }
    for (const Group& group : groups) keep_if_it_fits(group);
  }

  const Pass& pass_;
  const Bytes capacity_;
  // By falling priority, and then in the order of the pass.
  std::vector<Group> groups_;
};

}  // namespace

Bytes Footprint(Bytes size, Bytes granule) {
  return RoundUp(size, std::clamp(granule, 256_B, 4_KiB));
}

absl::StatusOr<Plan> MakePlan(const PlanRequest& request) {
  if (!std::has_single_bit(request.granule.count())) {
    return absl::InvalidArgumentError(
        absl::StrCat("a granule of ", request.granule.count(), " bytes is not a power of two"));
  }
  TG_ASSIGN_OR_RETURN(const Pass pass, Pass::Of(request));
  const Bytes capacity = RoundDown(request.budget, request.granule);
  const Planner planner(pass, capacity);
  Plan plan = planner.Best();

  const Plan bare = planner.OnlyHeld();
  const auto whole = [&](Bytes bytes) {
    // Held storages never move, so the others cannot count on sharing a granule with them.
    return RoundUp(bare.resident_bytes, request.granule) + RoundUp(bytes, request.granule);
  };
  plan.resident_budget = whole(pass.used + pass.on_demand);
  plan.smallest_budget = std::min(plan.resident_budget, whole(pass.peak));
  plan.largest_unit = pass.peak_unit;
  plan.overlap_budget =
      std::clamp(whole(pass.TwoLargestSteps(bare.resident).total() + pass.on_demand),
                 plan.smallest_budget, plan.resident_budget);
  if (request.budget < plan.smallest_budget || request.time_shared) {
    plan.resident = bare.resident;
    plan.resident_bytes = bare.resident_bytes;
    plan.moved_per_pass = bare.moved_per_pass;
  }
  plan.resident_budget = whole(pass.used + pass.occasional);
  if (request.budget < plan.resident_budget) plan.moved_per_pass += pass.occasional;
  if (plan.moved_per_pass > Bytes() && capacity > plan.resident_bytes) {
    plan.streaming_area = capacity - plan.resident_bytes;
    plan.demand_area = std::min(plan.streaming_area, pass.on_demand);
    const Bytes ahead = plan.streaming_area - plan.demand_area;
    const Pass::Steps steps = pass.TwoLargestSteps(plan.resident);
    if (steps.second > Bytes() && ahead >= steps.total())
      plan.prefetch_depth = (ahead - steps.first) / steps.second;
  }
  return plan;
}

absl::Status BudgetTooSmall(Bytes budget, Bytes smallest, std::string_view cause,
                            std::string_view advice) {
  // Sizes are printed rounded, so two that are close would read as one.
  const bool alike = absl::StrCat(budget) == absl::StrCat(smallest);
  return absl::ResourceExhaustedError(
      absl::StrCat("budget ", alike ? absl::StrCat(budget.count(), " B") : absl::StrCat(budget),
                   " is too small: ", cause, ". The smallest budget that works is ", smallest, " (",
                   smallest.count(), " bytes).", advice.empty() ? "" : " ", advice));
}

}  // namespace tidegate
