#include "tidegate/offload/internal/plan/stall_analysis.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

constexpr double kNegligibleShare = 0.02;
// The share of compute time that transfers may take and still be hidden. It is below 1 because
// layers differ in size and transfer rates vary.
constexpr double kHeadroom = 0.8;

// Whether most of the streamed bytes are in storages that some unit writes, as in training.
bool MostlyWritten(const PlanRequest& request, const Plan& plan) {
  std::vector<bool> written(request.storages.size());
  for (const Unit& unit : request.units) {
    for (const StorageId id : unit.writes) written[static_cast<size_t>(id)] = true;
  }
  Bytes changing;
  Bytes constant;
  for (size_t id = 0; id < written.size(); ++id) {
    if (!plan.resident[id]) (written[id] ? changing : constant) += request.storages[id];
  }
  return changing > constant;
}

// Estimates how many bytes could be transferred during one pass's compute, at the measured rate.
Bytes Hidden(const PlanRequest& request, const Plan& plan, const PassTimes& times) {
  // Written state moves in bursts, around updates that compute little, so its mean rate predicts
  // nothing.
  if (MostlyWritten(request, plan)) return {};
  const size_t steps = request.order.empty() ? request.units.size() : request.order.size();
  // With no room to prefetch, transfers ran only while compute waited. With room, they were the
  // bottleneck, and so ran all the time.
  const bool took_turns =
      plan.prefetch_depth == 0 && plan.streaming_area * steps < plan.moved_per_pass * 2;
  const absl::Duration moving = took_turns ? times.waited : times.time;
  const double share = kHeadroom * absl::FDivDuration(times.time - times.waited, moving);
  return Bytes(static_cast<uint64_t>(static_cast<double>(plan.moved_per_pass.count()) *
                                     std::clamp(share, 0.0, 1.0)));
}

std::string Waited(const PassTimes& times, const char* when) {
  return absl::StrFormat(
      "Compute waited for transfers %.0f%% of the time %s (%.3f of %.3f s measured)",
      100 * times.wait_share(), when, absl::ToDoubleSeconds(times.waited),
      absl::ToDoubleSeconds(times.time));
}

}  // namespace

absl::StatusOr<Bytes> BudgetToHide(PlanRequest request, Bytes hidden) {
  TG_ASSIGN_OR_RETURN(const Plan present, MakePlan(request));
  const Bytes granule = request.granule;
  uint64_t enough = present.resident_budget / granule;
  uint64_t least = std::max(request.budget, present.smallest_budget) / granule;
  while (least < enough) {
    const uint64_t middle = least + ((enough - least) / 2);
    request.budget = granule * middle;
    TG_ASSIGN_OR_RETURN(const Plan plan, MakePlan(request));
    const bool overlaps = plan.prefetch_depth > 0 || plan.moved_per_pass == Bytes();
    if (overlaps && plan.moved_per_pass <= hidden) {
      enough = middle;
    } else {
      least = middle + 1;
    }
  }
  return granule * enough;
}

absl::StatusOr<Verdict> MakeVerdict(const PlanRequest& request, const PassTimes& first,
                                    const PassTimes& steady, Bytes others, Bytes device_memory,
                                    Bytes reloaded) {
  TG_ASSIGN_OR_RETURN(const Plan plan, MakePlan(request));
  Verdict verdict = {.first = first, .steady = steady};
  std::string& text = verdict.text;
  if (steady.passes == 0) {
    text = first.passes == 0 ? "No pass has been measured, so there is too little to go on."
                             : Waited(first, "in the first pass") +
                                   ". That pass loads the model under any budget, so it is too "
                                   "little to go on: run more passes.";
    return verdict;
  }
  text = Waited(steady, "after the first pass");
  if (plan.moved_per_pass == Bytes() && reloaded > Bytes()) {
    absl::StrAppend(&text, ". The model fits, but ", reloaded,
                    " had to be loaded again after being sent home, or after giving way to other "
                    "models or allocations.");
  } else if (steady.waited == absl::ZeroDuration() && plan.moved_per_pass == Bytes()) {
    // Passes with no transfers are timed only as they are submitted, not as they run, so the text
    // leaves out their length.
    text = "Everything stays on the device, so compute never waited after the first pass.";
  } else if (steady.wait_share() < kNegligibleShare) {
    text += ", which is negligible.";
  } else if (plan.moved_per_pass == Bytes()) {
    text += ". Everything stays on the device already, so a larger budget would not help.";
  } else {
    TG_ASSIGN_OR_RETURN(const Bytes planned, BudgetToHide(request, Hidden(request, plan, steady)));
    // Whole MiB print exactly, so the figure can be typed as it stands.
    const Bytes budget = RoundUp(planned + others, 1_MiB);
    verdict.budget = budget;
    // A budget that keeps everything resident is sure to work. A smaller one is an estimate.
    const bool everything = planned >= plan.resident_budget;
    absl::StrAppend(&text, ". A budget of ", everything ? "" : "about ", budget / 1_MiB,
                    everything ? " MiB would remove that wait by keeping everything on the device"
                               : " MiB should remove that wait",
                    budget > device_memory
                        ? absl::StrCat(", but the device has only ", device_memory, ".")
                        : ".");
  }
  return verdict;
}

}  // namespace tidegate::internal
