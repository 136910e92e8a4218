// Runs layers in order, loading the next on its own stream while the present one computes.
//
// It is for callers who move their own weights; an Offloader needs only a budget. At most two
// layers are loaded at once, besides a first that stays. The pipeline orders its streams on the
// device and never waits for them, at the cost of two events and two waits a layer. The caller's
// functions run on the calling thread, and only submit work.
//
// Under WSL, whose driver batches submissions, it does wait for each layer's compute. See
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

  // Gets the load stream. It may block: the layer before has had its compute submitted. If it fails
  // it must leave nothing loaded, for no unload follows.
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
  // The pipeline starts after this stream's work so far, and the stream's future work follows the
  // pipeline's, even after an error.
  std::optional<Stream> caller_stream;
  // If not, every layer is already loaded, and only `compute` and its stream are used.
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
