// Runs layers in order, loading the next on its own stream while the present one computes.
//
// The pipeline is for callers who move their own weights; an Offloader does the moving for you. At
// most two layers are loaded at once, besides a resident first layer. The pipeline orders its
// streams on the device and never blocks the host, at the cost of two events and two waits a layer.
// The caller's functions run on the calling thread, and only submit work.
//
// Under WSL, whose driver batches submissions, the host does wait for each layer's compute. See
// TIDEGATE_WDDM_WORKAROUND in docs/offload.md.

#ifndef TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_
#define TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_

#include <cstddef>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "tidegate/sync/stream.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

struct LayerFunctions {
  using Function = std::function<absl::Status(size_t layer, const Stream& stream)>;

  // Called with the load stream. It may block, since the previous layer's compute has been
  // submitted. If it fails, it must leave nothing loaded, because `unload` is not called.
  Function load;
  // Called with the compute stream, which is ordered after the layer's load.
  Function compute;
  // Called with the load stream, which is ordered after the layer's compute, so the next load can
  // reuse the memory at once.
  Function unload;
};

struct LayerPipelineOptions {
  Stream load_stream;
  Stream compute_stream;
  // The pipeline starts after this stream's work so far, and the stream's future work follows the
  // pipeline's, even after an error.
  std::optional<Stream> caller_stream;
  // If false, every layer is already loaded, and only `compute` and its stream are used.
  bool offload = true;
  // Layer 0 is already loaded and stays so, which lets compute start at once.
  bool first_is_resident = false;
  // Unloads each layer before loading the next: half the memory, and no overlap.
  bool one_at_a_time = false;
};

// Returns once all work is submitted, or at the first error. Either way, every layer that it
// loaded has been unloaded.
absl::Status RunLayerPipeline(SyncManager& sync, size_t layers, const LayerFunctions& functions,
                              const LayerPipelineOptions& options);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_LAYER_PIPELINE_H_
