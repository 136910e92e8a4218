#include "tidegate/tools/stream_checkpoint.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/file_uploader.h"
#include "tidegate/offload/layer_pipeline.h"
#include "tidegate/offload/layers.h"
#include "tidegate/tools/budget_error.h"
#include "tidegate/tools/kernels/kernels.h"

namespace tidegate::tools {
namespace {

using internal::Quote;

constexpr Bytes kCrcSize{sizeof(uint32_t)};
// As if each tensor had an allocation of its own.
constexpr Bytes kTensorAlignment = 256_B;
// Queued work takes host memory, so submission stays within two batches of this many tensors.
constexpr size_t kBatchTensors = 512;

// A layer's one block of device memory: its tensors, then a CRC for each.
struct Layout {
  Layer layer;
  std::vector<Bytes> offsets;
  Bytes crcs_offset;
  Bytes size;
  // Where its CRCs go among those of all layers.
  Bytes results_offset;
};

std::vector<Layout> LayOut(const Checkpoint& checkpoint) {
  std::vector<Layout> layouts;
  Bytes results;
  for (Layer& layer : FindLayers(checkpoint.tensors())) {
    Layout& layout =
        layouts.emplace_back(Layout{.layer = std::move(layer), .results_offset = results});
    for (const TensorInfo* tensor : layout.layer.tensors) {
      layout.offsets.push_back(layout.crcs_offset);
      layout.crcs_offset += RoundUp(tensor->data.length, kTensorAlignment);
    }
    layout.size = layout.crcs_offset + kCrcSize * layout.offsets.size();
    results += kCrcSize * layout.offsets.size();
  }
  return layouts;
}

// Room for any two layers that follow each other. Neither need start on a granule's edge, so each
// may touch one granule more than its size takes.
Bytes OverlapBudget(std::span<const Layout> layouts, size_t passes, Bytes granule) {
  const auto mapped = [&](size_t i) {
    return RoundUp(layouts[i % layouts.size()].size, granule) + granule;
  };
  Bytes budget;
  for (size_t i = 0; i < layouts.size(); ++i) {
    const bool has_next = i + 1 < layouts.size() || passes > 1;
    budget = std::max(budget, mapped(i) + (has_next ? mapped(i + 1) : 0_B));
  }
  return budget;
}

// A step of the pipeline is one layer in one pass.
class Streamer {
 public:
  Streamer(Runtime& runtime, std::span<const Layout> layouts, const StreamOptions& options)
      : runtime_(runtime),
        layouts_(layouts),
        options_(options),
        steps_(layouts.size() * options.passes) {}

  absl::Status Run(const Checkpoint& checkpoint, const LayerPipelineOptions& pipeline,
                   StreamResult& result) {
    TG_RETURN_IF_ERROR(LoadKernels(runtime_.backend(), runtime_.device()));
    TG_ASSIGN_OR_RETURN(uploader_, FileUploader::Create(runtime_));
    const Bytes results_size = kCrcSize * checkpoint.tensors().size();
    TG_RETURN_IF_ERROR(runtime_.arena().Reserve(RoundUp(results_size, PinnedArena::kAlignment)));
    TG_ASSIGN_OR_RETURN(results_, runtime_.NewHostBuffer(results_size, "checksums"));

    const absl::Duration start = Clock::Monotonic().Now();
    TG_RETURN_IF_ERROR(RunLayerPipeline(runtime_.sync(), steps_,
                                        {.load = std::bind_front(&Streamer::Load, this),
                                         .compute = std::bind_front(&Streamer::Compute, this),
                                         .unload = std::bind_front(&Streamer::Unload, this)},
                                        pipeline));
    TG_ASSIGN_OR_RETURN(const ReadView crcs, results_.ReadOnHost());
    result.time = Clock::Monotonic().Now() - start;
    result.moved = moved_;
    result.bypassed_cache = uploader_->bypassed_cache();

    result.crcs.resize(checkpoint.tensors().size());
    const std::byte* next = crcs.data();
    for (const Layout& layout : layouts_) {
      for (const TensorInfo* tensor : layout.layer.tensors) {
        std::memcpy(&result.crcs[tensor - checkpoint.tensors().data()], next, kCrcSize.count());
        next += kCrcSize.count();
      }
    }
    return absl::OkStatus();
  }

 private:
  const Layout& LayoutOf(size_t step) const { return layouts_[step % layouts_.size()]; }

  absl::Status Load(size_t step, const Stream& stream) {
    // The uploader knows a whole pass ahead, so it reads on across layers and passes.
    for (; announced_ < std::min(steps_, step + layouts_.size() + 1); ++announced_) {
      for (const TensorInfo* tensor : LayoutOf(announced_).layer.tensors) {
        TG_RETURN_IF_ERROR(uploader_->Expect(tensor->data));
      }
    }
    const Layout& layout = LayoutOf(step);
    TG_ASSIGN_OR_RETURN(Blob blob, runtime_.NewBlob(layout.size, stream, layout.layer.name));
    for (size_t i = 0; i < layout.offsets.size(); ++i) {
      const Bytes length = layout.layer.tensors[i]->data.length;
      TG_RETURN_IF_ERROR(uploader_->Upload(blob, layout.offsets[i], length, stream));
      moved_ += length;
      if (options_.progress) options_.progress(moved_);
    }
    loaded_[step] = std::move(blob);
    return absl::OkStatus();
  }

  absl::Status Compute(size_t step, const Stream& stream) {
    const Layout& layout = LayoutOf(step);
    const Blob& blob = loaded_.at(step);
    Backend& backend = runtime_.backend();
    TG_ASSIGN_OR_RETURN(WriteView view, blob.Write(stream));
    auto* const crcs = reinterpret_cast<uint32_t*>(view.data() + layout.crcs_offset.count());
    TG_RETURN_IF_ERROR(
        backend.Fill(stream.handle(), crcs, std::byte{0}, layout.size - layout.crcs_offset));
    for (size_t i = 0; i < layout.offsets.size(); ++i) {
      const std::span<const std::byte> tensor = view.bytes().subspan(
          layout.offsets[i].count(), layout.layer.tensors[i]->data.length.count());
      TG_RETURN_IF_ERROR(LaunchCrc32(backend, stream.handle(), tensor, crcs + i));
    }
    view.Close();
    return Copy(results_, blob, stream,
                {.to_offset = layout.results_offset, .from_offset = layout.crcs_offset});
  }

  absl::Status Unload(size_t step, const Stream& stream) {
    loaded_.erase(step);
    batch_tensors_ += LayoutOf(step).offsets.size();
    if (batch_tensors_ < kBatchTensors) return absl::OkStatus();
    // Waiting for the batch before this one leaves the streams with work to do.
    batch_tensors_ = 0;
    TG_ASSIGN_OR_RETURN(const Point end, runtime_.sync().Record(stream));
    return runtime_.sync().HostWait(std::exchange(last_batch_, Fence(end)));
  }

  Runtime& runtime_;
  const std::span<const Layout> layouts_;
  const StreamOptions& options_;
  const size_t steps_;
  std::unique_ptr<FileUploader> uploader_;
  HostBuffer results_;
  absl::flat_hash_map<size_t, Blob> loaded_;
  size_t announced_ = 0;
  size_t batch_tensors_ = 0;
  Fence last_batch_;
  Bytes moved_;
};

}  // namespace

absl::StatusOr<StreamResult> StreamCheckpoint(Runtime& runtime, const Checkpoint& checkpoint,
                                              const StreamOptions& options) {
  if (options.passes == 0) return absl::InvalidArgumentError("there must be at least one pass");
  const std::vector<Layout> layouts = LayOut(checkpoint);
  if (layouts.empty()) return StreamResult{};

  const Bytes budget = runtime.pool().budget().limit();
  const Bytes granule = runtime.pool().granule();
  const Layout& largest = *std::ranges::max_element(layouts, {}, &Layout::size);
  StreamResult result{.layers = layouts.size(),
                      .smallest_budget = RoundUp(largest.size, granule),
                      .overlap_budget = OverlapBudget(layouts, options.passes, granule)};
  const DeviceInfo& device = runtime.device_info();
  const std::string cause = absl::StrCat("layer ", Quote(largest.layer.name), " needs ",
                                         largest.size, ", mapped in units of ", granule);
  if (device.memory < result.smallest_budget) {
    return DeviceTooSmall("the model", device, result.smallest_budget, cause);
  }
  if (budget < result.smallest_budget) return BudgetTooSmall(budget, result.smallest_budget, cause);
  result.overlapped = layouts.size() * options.passes > 1 &&
                      std::min(budget, device.memory) >= result.overlap_budget;

  LayerPipelineOptions pipeline{.one_at_a_time = !result.overlapped};
  const absl::Cleanup retire = [&] {
    runtime.sync().Retire(pipeline.load_stream).IgnoreError();
    runtime.sync().Retire(pipeline.compute_stream).IgnoreError();
  };
  TG_ASSIGN_OR_RETURN(pipeline.load_stream, runtime.NewStream("load"));
  TG_ASSIGN_OR_RETURN(pipeline.compute_stream, runtime.NewStream("compute"));
  TG_RETURN_IF_ERROR(Streamer(runtime, layouts, options).Run(checkpoint, pipeline, result));
  return result;
}

}  // namespace tidegate::tools
