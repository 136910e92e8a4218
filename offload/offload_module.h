// Runs a module tree within the runtime's budget, with no change to its code.
//
//   TG_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open("model/"));
//   TG_RETURN_IF_ERROR(Offload(model, CheckpointProvider(checkpoint), *runtime, stream).status());
//   TG_RETURN_IF_ERROR(model.Forward(x, stream));
//
// Each value stays where the provider has it, is read from there when needed, and is never written
// there. A value that has to be cast is converted once, into host memory or the spill file. The
// order of use is learned from the calls to the root. The tree stays offloaded for the rest of its
// life.

#ifndef TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_
#define TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_

#include <optional>

#include "absl/status/statusor.h"
#include "tidegate/offload/module_io.h"
#include "tidegate/offload/offloader.h"

namespace tidegate {

struct OffloadModuleOptions {
  // The largest subtree that becomes one unit. If unset, each leaf is a unit. See FindUnits().
  std::optional<Bytes> unit_threshold;
  LoadOptions load;
  OffloadOptions offload;
};

// Checks the provider as Load() does, and the budget, and changes nothing after an error. A
// parameter that the provider is allowed to lack keeps its current value, which is downloaded on
// `stream`. The result need not be kept: it is for Hold(), Park(), stats() and the like. Each unit
// is named with its module's full name.
absl::StatusOr<Offloader> Offload(Module& root, const TensorProvider& provider, Runtime& runtime,
                                  const Stream& stream, const OffloadModuleOptions& options = {});

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_
