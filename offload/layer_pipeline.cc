#include "tidegate/offload/layer_pipeline.h"

#include <deque>

#include "tidegate/base/status.h"
#include "tidegate/sync/point.h"

namespace tidegate {
namespace {

class Pipeline {
 public:
  Pipeline(SyncManager& sync, const LayerFunctions& functions, const LayerPipelineOptions& options)
      : sync_(sync), functions_(functions), options_(options) {}

  absl::Status Run(size_t layers) {
    const size_t room = options_.one_at_a_time ? 1 : 2;
    absl::Status status;
    for (size_t layer = 0; layer < layers && status.ok(); ++layer) {
      if (loaded_.size() == room) status = UnloadOldest();
      // A load may block this thread, so the layer before has had its compute submitted by now.
      if (status.ok()) status = LoadAndCompute(layer);
    }
    while (!loaded_.empty()) status.Update(UnloadOldest());
    return status;
  }

 private:
  struct Loaded {
    size_t layer;
    Point computed;
  };

  absl::Status LoadAndCompute(size_t layer) {
    const Stream& compute = options_.compute_stream;
    TG_RETURN_IF_ERROR(functions_.load(layer, options_.load_stream));
    Loaded& entry = loaded_.emplace_back(Loaded{.layer = layer});
    // Both edges are recorded at once. A lazy mark's event would cover the next layer's work too.
    TG_ASSIGN_OR_RETURN(const Point ready, sync_.Record(options_.load_stream));
    TG_RETURN_IF_ERROR(sync_.Wait(compute, ready));

    // A compute that fails may have submitted some work, which the unload must follow too.
    absl::Status status = functions_.compute(layer, compute);
    const absl::StatusOr<Point> computed = sync_.Record(compute);
    entry.computed = computed.ok() ? *computed : sync_.Mark(compute);
    status.Update(computed.status());
    return status;
  }

  absl::Status UnloadOldest() {
    const Loaded oldest = loaded_.front();
    loaded_.pop_front();
    absl::Status status = sync_.Wait(options_.load_stream, oldest.computed);
    // If the stream cannot be made to wait, this thread must.
    if (!status.ok()) status.Update(sync_.HostWait(oldest.computed));
    status.Update(functions_.unload(oldest.layer, options_.load_stream));
    return status;
  }

  SyncManager& sync_;
  const LayerFunctions& functions_;
  const LayerPipelineOptions& options_;
  std::deque<Loaded> loaded_;
};

}  // namespace

absl::Status RunLayerPipeline(SyncManager& sync, size_t layers, const LayerFunctions& functions,
                              const LayerPipelineOptions& options) {
  if (!functions.load || !functions.compute || !functions.unload) {
    return absl::InvalidArgumentError("a layer pipeline needs load, compute and unload functions");
  }
  TG_RETURN_IF_ERROR(WithContext(sync.Check(options.load_stream), "the pipeline's load stream"));
  TG_RETURN_IF_ERROR(
      WithContext(sync.Check(options.compute_stream), "the pipeline's compute stream"));
  return Pipeline(sync, functions, options).Run(layers);
}

}  // namespace tidegate
