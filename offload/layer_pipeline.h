// Runs layers in order, loading the next on its own stream while the present one computes.
//
// At most two layers are loaded at once. The pipeline orders the two streams on the device and
// never waits for either, at the cost of two events and two waits a layer. The caller's functions
// run on the calling thread, and only submit work.

#ifndef TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_
#define TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_

#include <cstddef>
#include <functional>

#include "absl/status/status.h"
#include "tidegate/sync/stream.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

struct LayerFunctions {
  using Function = std::function<absl::Status(size_t layer, const Stream& stream)>;

  // Gets the load stream. If it fails it must leave nothing loaded: no unload follows.
  Function load;
  // Gets the compute stream, whose work follows the layer's load.
  Function compute;
  // Gets the load stream, whose work follows the layer's compute, so the next load can reuse the
  // memory at once.
  Function unload;
};

struct LayerPipelineOptions {
  Stream load_stream;
  Stream compute_stream;
  // Unloads each layer before loading the next: half the memory, and no overlap.
  bool one_at_a_time = false;
};

// Returns once all work is submitted, or at the first error. Either way, every layer that was
// loaded has been unloaded.
absl::Status RunLayerPipeline(SyncManager& sync, size_t layers, const LayerFunctions& functions,
                              const LayerPipelineOptions& options);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_
