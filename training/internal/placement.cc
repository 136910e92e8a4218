#include "tidegate/training/internal/placement.h"

#include <algorithm>
#include <set>

#include "tidegate/device/host/host_backend.h"
#include "tidegate/offload/plan.h"
#include "tidegate/training/internal/parameter_store.h"

namespace tidegate::internal {

absl::StatusOr<StepOptions> ChoosePlacement(Runtime& runtime, const TrainableModel& model,
                                            StepOptions options) {
  const DeviceInfo& device = runtime.device_info();
  const auto footprint = [&](Bytes size) {
    return Footprint(std::min(size, 1024 * 1024_GiB), device.granule);
  };
  const bool bf16 = options.precision == Precision::kBf16;

  // The sizes of trainable values with their gradients, of the optimizer's state, and of everything
  // that is not trained.
  Bytes trained;
  Bytes state;
  Bytes fixed;
  for (const ParameterInfo& info : model.parameters()) {
    if (info.same_as) continue;
    TG_ASSIGN_OR_RETURN(const size_t count, CountOf(info));
    const Bytes floats = footprint(4_B * count);
    const Bytes value =
        bf16 && info.role != ParameterInfo::Role::kBuffer ? footprint(2_B * count) : floats;
    if (info.role == ParameterInfo::Role::kTrainable) {
      trained += value + floats;
      state += floats * (bf16 ? 3 : 2);
    } else {
      fixed += info.source ? footprint(info.source->length) : value;
    }
  }
  Bytes saved;
  Bytes widest;
  Bytes largest_saved;
  std::set<Bytes> scratches;
  for (const Stage& stage : model.stages()) {
    fixed += footprint(stage.output) +
             (scratches.insert(stage.scratch).second ? footprint(stage.scratch) : Bytes());
    saved += footprint(stage.saved);
    widest = std::max(widest, footprint(stage.output));
    largest_saved = std::max(largest_saved, footprint(stage.saved));
  }
  // Leave room for two output gradients, one recomputed output, and the plan's rounding.
  fixed += (3 * widest) + device.granule + options.offload.reserved;
  const Bytes budget = std::min(runtime.pool().budget().limit(), device.memory);

  if (device.host_accessible && options.weights == WeightPlacement::kHome)
    options.weights = WeightPlacement::kAuto;
  if (!device.host_accessible && options.weights == WeightPlacement::kAuto &&
      fixed + trained + state + largest_saved > budget) {
    const Bytes pinned = std::min(runtime.arena().budget().limit(),
                                  options.offload.pinned_limit.value_or(Bytes::Unlimited()));
    if (trained <= pinned / 2 && trained + state <= HostMemoryLimit() / 2)
      options.weights = WeightPlacement::kHome;
  }
  if (options.activations == ActivationPlacement::kAuto) {
    const Bytes rest =
        fixed + trained + (options.weights == WeightPlacement::kHome ? Bytes() : state);
    // If something has to be offloaded anyway, offload the activations too: transfers overlap
    // compute, and recomputation does not.
    options.activations = ActivationPlacement::kOffload;
    if (rest + largest_saved <= budget) options.activations = ActivationPlacement::kRecompute;
    if (rest + saved <= budget) options.activations = ActivationPlacement::kKeep;
  }
  return options;
}

}  // namespace tidegate::internal
