#include "tidegate/tools/checkpoint/stream_checkpoint.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/container/flat_hash_set.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/offload/offloader.h"
#include "tidegate/tools/checkpoint/layered_model.h"
#include "tidegate/tools/kernels/kernels.h"

namespace tidegate::tools {
namespace {

constexpr Bytes kCrcSize{sizeof(uint32_t)};
// Queued work takes host memory, so submission stays within two batches of this many tensors.
constexpr size_t kBatchTensors = 512;
// Loading this far ahead keeps a disk busy, however small the layers are.
constexpr Bytes kReadAhead = 32_MiB;

// How much of the budget is worth taking. One pass gains nothing from resident layers, and with no
// budget given, the machine's other programs need memory too.
Bytes WorthTaking(const Plan& plan, size_t passes, Bytes budget, const DeviceInfo& device) {
  if (passes == 1) return std::max(plan.overlap_budget, RoundUp(kReadAhead, device.granule));
  if (budget != Bytes::Unlimited()) return budget;
  return std::max(plan.overlap_budget, device.memory / 2);
}

// Reading in place spares a copy of every byte, but can take one more page for each tensor. It is
// chosen unless those pages would cost the overlap or make a resident model stream.
absl::StatusOr<FilePlacement> ChoosePlacement(const LayeredModel& model, const Plan& aligned,
                                              Bytes limit, const DeviceInfo& device) {
  // The checksum kernel reads whole words.
  const auto on_a_word = [](const TensorInfo* tensor) { return tensor->data.offset % 4 == 0; };
  if (!device.host_accessible || !std::ranges::all_of(model.tensors, on_a_word))
    return FilePlacement::kAligned;
  TG_ASSIGN_OR_RETURN(const Plan in_place,
                      model.PlanFor(limit, device.granule, FilePlacement::kInPlace));
  const Bytes needed =
      limit >= aligned.resident_budget ? in_place.resident_budget : in_place.overlap_budget;
  return limit >= needed ? FilePlacement::kInPlace : FilePlacement::kAligned;
}

// A file system can accept the request to bypass the cache, and refuse only the read.
bool BypassesCache(const Checkpoint& checkpoint) {
  using internal::File;
  alignas(File::kDirectAlignment.count()) std::array<std::byte, File::kDirectAlignment.count()>
      page{};
  absl::flat_hash_set<const FileInfo*> seen;
  return std::ranges::all_of(checkpoint.tensors(), [&](const TensorInfo& tensor) {
    if (!seen.insert(tensor.data.file.get()).second) return true;
    const absl::StatusOr<std::shared_ptr<File>> file = File::Reopen(*tensor.data.file);
    return file.ok() && (*file)->Read(0, page).ok() && (*file)->bypasses_cache();
  });
}

class Streamer {
 public:
  // `crcs` is device memory, with a place for each storage.
  Streamer(Runtime& runtime, const LayeredModel& model, Offloader offloader, const Stream& stream,
           uint32_t* crcs)
      : runtime_(runtime),
        model_(model),
        offloader_(std::move(offloader)),
        stream_(stream),
        crcs_(crcs) {}

  absl::Status Run(const Checkpoint& checkpoint, const StreamOptions& options,
                   FilePlacement placement, StreamResult& result) {
    TG_RETURN_IF_ERROR(RegisterModel(options.passes, placement));
    const Bytes size = kCrcSize * model_.tensors.size();
    TG_RETURN_IF_ERROR(runtime_.arena().Reserve(RoundUp(size, PinnedArena::kAlignment)));
    TG_ASSIGN_OR_RETURN(const HostBuffer results, runtime_.NewHostBuffer(size, "checksums"));

    const absl::Duration start = Clock::Monotonic().Now();
    for (size_t pass = 0; pass < options.passes; ++pass) {
      for (uint32_t layer = 0; layer < model_.layers.size(); ++layer) {
        TG_RETURN_IF_ERROR(Checksum(layer));
        TG_RETURN_IF_ERROR(Throttle(model_.layers[layer].reads.size()));
        if (options.progress) options.progress(checksummed_);
      }
    }
    TG_ASSIGN_OR_RETURN(WriteView to, results.Write(stream_));
    TG_RETURN_IF_ERROR(runtime_.backend().Copy(stream_.handle(), to.data(), crcs_, size));
    to.Close();
    TG_ASSIGN_OR_RETURN(const ReadView crcs, results.ReadOnHost());
    result.time = Clock::Monotonic().Now() - start;
    result.moved = offloader_.stats().loaded;
    // The reserve is budget that we chose not to take, so no other user of memory needs it.
    TG_ASSIGN_OR_RETURN(result.verdict, offloader_.verdict(/*others=*/Bytes()));

    result.crcs.resize(model_.tensors.size());
    const std::byte* next = crcs.data();
    for (const TensorInfo* tensor : model_.tensors) {
      std::memcpy(&result.crcs[tensor - checkpoint.tensors().data()], next, kCrcSize.count());
      next += kCrcSize.count();
    }
    return absl::OkStatus();
  }

 private:
  absl::Status RegisterModel(size_t passes, FilePlacement placement) {
    for (const TensorInfo* tensor : model_.tensors) {
      TG_RETURN_IF_ERROR(offloader_.AddStorage(tensor->name, tensor->data, placement).status());
    }
    std::vector<UnitUse> order;
    for (const Unit& layer : model_.layers) {
      TG_ASSIGN_OR_RETURN(const UnitId unit, offloader_.AddUnit(layer));
      order.emplace_back(unit);
    }
    return offloader_.SetOrder(std::move(order), passes);
  }

  absl::Status Checksum(uint32_t layer) {
    Backend& backend = runtime_.backend();
    const std::vector<StorageId>& tensors = model_.layers[layer].reads;
    uint32_t* crc = crcs_ + static_cast<size_t>(tensors.front());
    TG_ASSIGN_OR_RETURN(const Lease lease, offloader_.Acquire(UnitId{layer}, stream_));
    TG_RETURN_IF_ERROR(
        backend.Fill(stream_.handle(), crc, std::byte{0}, kCrcSize * tensors.size()));
    for (const StorageId tensor : tensors) {
      const std::span<const std::byte> bytes = lease.bytes(tensor);
      if (!bytes.empty()) TG_RETURN_IF_ERROR(LaunchCrc32(backend, stream_.handle(), bytes, crc));
      checksummed_ += Bytes(bytes.size());
      ++crc;
    }
    return absl::OkStatus();
  }

  // Keeps the host at most two batches ahead of the stream.
  absl::Status Throttle(size_t tensors) {
    batch_tensors_ += tensors;
    if (batch_tensors_ < kBatchTensors) return absl::OkStatus();
    // Waiting for the batch before this one leaves the stream with work to do.
    batch_tensors_ = 0;
    TG_ASSIGN_OR_RETURN(const Point end, runtime_.sync().Record(stream_));
    return runtime_.sync().HostWait(std::exchange(last_batch_, Fence(end)));
  }

  Runtime& runtime_;
  const LayeredModel& model_;
  Offloader offloader_;
  const Stream stream_;
  uint32_t* const crcs_;
  size_t batch_tensors_ = 0;
  Fence last_batch_;
  Bytes checksummed_;
};

}  // namespace

absl::StatusOr<StreamResult> StreamCheckpoint(Runtime& runtime, const Checkpoint& checkpoint,
                                              const StreamOptions& options) {
  if (options.passes == 0) return absl::InvalidArgumentError("there must be at least one pass");
  const LayeredModel model = LayeredModel::Of(checkpoint);
  if (model.layers.empty()) return StreamResult{};

  const DeviceInfo& device = runtime.device_info();
  const Bytes budget = runtime.pool().budget().limit();
  const Bytes limit = std::min(budget, device.memory);
  TG_ASSIGN_OR_RETURN(const Plan plan, model.PlanFor(limit, device.granule));
  TG_RETURN_IF_ERROR(model.CheckFits(plan, device));
  TG_RETURN_IF_ERROR(model.CheckFits(plan, budget, device.granule));
  StreamResult result{.layers = model.layers.size(),
                      .smallest_budget = plan.smallest_budget,
                      .overlap_budget = plan.overlap_budget,
                      .overlapped = model.layers.size() > 1 && limit >= plan.overlap_budget};

  const Bytes usable = RoundDown(limit, device.granule);
  TG_ASSIGN_OR_RETURN(const FilePlacement placement, ChoosePlacement(model, plan, limit, device));
  TG_ASSIGN_OR_RETURN(const Plan placed, model.PlanFor(limit, device.granule, placement));
  const Bytes taken = std::min(usable, WorthTaking(placed, options.passes, budget, device));
  TG_ASSIGN_OR_RETURN(Offloader offloader,
                      Offloader::Create(runtime, {.reserved = usable - taken}));
  Backend& backend = runtime.backend();
  TG_RETURN_IF_ERROR(LoadKernels(backend, runtime.device()));
  TG_ASSIGN_OR_RETURN(const Stream stream, runtime.NewStream("compute"));
  const absl::Cleanup retire = [&] { runtime.sync().Retire(stream).IgnoreError(); };

  // In the pool, these few bytes would add a granule to the smallest budget.
  const Bytes size = kCrcSize * model.tensors.size();
  TG_ASSIGN_OR_RETURN(std::byte* const crcs, backend.Allocate(runtime.device(), size));
  const absl::Cleanup give_back = [&] {
    if (runtime.sync().HostWait(stream).ok())
      backend.Free(runtime.device(), crcs, size).IgnoreError();
  };
  TG_RETURN_IF_ERROR(
      Streamer(runtime, model, std::move(offloader), stream, reinterpret_cast<uint32_t*>(crcs))
          .Run(checkpoint, options, placement, result));
  result.bypassed_cache = BypassesCache(checkpoint);
  return result;
}

}  // namespace tidegate::tools
