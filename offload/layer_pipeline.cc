#include "tidegate/offload/layer_pipeline.h"

#include <deque>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/wddm.h"
#include "tidegate/sync/point.h"

namespace tidegate {
namespace {

class Pipeline {
 public:
  Pipeline(SyncManager& sync, const LayerFunctions& functions, const LayerPipelineOptions& options,
           internal::WddmWorkaround wddm)
      : sync_(sync), functions_(functions), options_(options), wddm_(wddm) {}

  absl::Status Run(size_t layers) {
    std::vector<Stream> streams = {options_.compute_stream};
    if (options_.offload) streams.push_back(options_.load_stream);
    const std::optional<Stream>& caller = options_.caller_stream;
    if (caller) {
      const Point start = End(*caller);
      for (const Stream& stream : streams) TG_RETURN_IF_ERROR(sync_.Wait(stream, start));
    }
    absl::Status status;
    for (size_t layer = 0; layer < layers && status.ok(); ++layer) status = RunLayer(layer);
    while (!loaded_.empty()) status.Update(UnloadOldest());
    status.Update(wddm_.AwaitCompute(computed_));
    if (caller) {
      for (const Stream& stream : streams) status.Update(Follow(*caller, End(stream)));
    }
    return status;
  }

 private:
  struct Loaded {
    size_t layer;
    Point computed;
  };

  absl::Status RunLayer(size_t layer) {
    if (!options_.offload) return functions_.compute(layer, options_.compute_stream);
    const bool moves = layer > 0 || !options_.first_is_resident;
    if (moves) TG_RETURN_IF_ERROR(Load(layer));

    // A compute that fails may have submitted some work, which the unload must follow too.
    const absl::Status status = functions_.compute(layer, options_.compute_stream);
    computed_ = End(options_.compute_stream);
    if (moves) loaded_.back().computed = computed_;
    return status.ok() ? wddm_.Flush(computed_) : status;
  }

  absl::Status Load(size_t layer) {
    const size_t room = options_.one_at_a_time ? 1 : 2;
    if (loaded_.size() == room) TG_RETURN_IF_ERROR(UnloadOldest());
    TG_RETURN_IF_ERROR(functions_.load(layer, options_.load_stream));
    loaded_.push_back({.layer = layer});
    const Point ready = End(options_.load_stream);
    TG_RETURN_IF_ERROR(wddm_.Flush(ready));
    TG_RETURN_IF_ERROR(wddm_.AwaitCompute(computed_));
    return sync_.Wait(options_.compute_stream, ready);
  }

  absl::Status UnloadOldest() {
    const Loaded oldest = loaded_.front();
    loaded_.pop_front();
    absl::Status status = Follow(options_.load_stream, oldest.computed);
    status.Update(functions_.unload(oldest.layer, options_.load_stream));
    return status;
  }

  // Returns a point after the stream's work so far. A mark is only the fallback, because its event
  // is recorded later and would cover the next layer's work too.
  Point End(const Stream& stream) {
    const absl::StatusOr<Point> recorded = sync_.Record(stream);
    return recorded.ok() ? *recorded : sync_.Mark(stream);
  }

  // Makes the stream wait for the point. If that fails, this thread waits for the point instead.
  absl::Status Follow(const Stream& stream, Point point) {
    absl::Status status = sync_.Wait(stream, point);
    if (!status.ok()) status.Update(sync_.HostWait(point));
    return status;
  }

  SyncManager& sync_;
  const LayerFunctions& functions_;
  const LayerPipelineOptions& options_;
  const internal::WddmWorkaround wddm_;
  std::deque<Loaded> loaded_;
  // The point after the latest layer's compute.
  Point computed_;
};

}  // namespace

absl::Status RunLayerPipeline(SyncManager& sync, size_t layers, const LayerFunctions& functions,
                              const LayerPipelineOptions& options) {
  if (!functions.compute || (options.offload && (!functions.load || !functions.unload))) {
    return absl::InvalidArgumentError(
        "a layer pipeline needs a compute function and, to offload, load and unload functions");
  }
  const auto check = [&](const Stream& stream, std::string_view role) {
    return WithContext(sync.Check(stream), absl::StrCat("the pipeline's ", role, " stream"));
  };
  TG_RETURN_IF_ERROR(check(options.compute_stream, "compute"));
  if (options.caller_stream) TG_RETURN_IF_ERROR(check(*options.caller_stream, "caller"));
  internal::WddmWorkaround wddm;
  if (options.offload) {
    TG_RETURN_IF_ERROR(check(options.load_stream, "load"));
    TG_ASSIGN_OR_RETURN(wddm, internal::WddmWorkaround::For(sync, options.compute_stream.device()));
  }
  return Pipeline(sync, functions, options, wddm).Run(layers);
}

}  // namespace tidegate
