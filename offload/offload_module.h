// Runs a module tree within the runtime's budget, with no change to its code.
//
//   TG_ASSIGN_OR_RETURN(Checkpoint checkpoint, Checkpoint::Open("model/"));
//   TG_RETURN_IF_ERROR(Offload(model, CheckpointProvider(checkpoint), *runtime, stream).status());
//   TG_RETURN_IF_ERROR(model.Forward(x, stream));
//
// Each value stays where the provider has it, which is never written, and is read when it is
// needed. One that has to be cast is converted once, into a tier. The order of use is learned from
// the calls to the root. The tree stays offloaded for the rest of its life.

#ifndef TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_
#define TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_

#include <optional>

#include "absl/status/statusor.h"
#include "tidegate/offload/module_io.h"
#include "tidegate/offload/offloader.h"

namespace tidegate {

struct OffloadModuleOptions {
  // See FindUnits().
  std::optional<Bytes> unit_threshold;
  LoadOptions load;
  OffloadOptions offload;
};

// It checks the provider as Load() does, and the budget, and changes nothing after an error. What
// the provider may lack keeps its present value, which is fetched on `stream`. The result need not
// be kept: it is for Hold(), Park(), stats() and the like. A unit has its module's full name.
absl::StatusOr<Offloader> Offload(Module& root, const TensorProvider& provider, Runtime& runtime,
                                  const Stream& stream, const OffloadModuleOptions& options = {});

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_OFFLOAD_MODULE_H_
