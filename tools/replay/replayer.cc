#include "tidegate/tools/replay/replayer.h"

#include <algorithm>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/plan.h"
#include "tidegate/tools/cli/budget_error.h"
#include "tidegate/tools/cli/race_error.h"
#include "tidegate/tools/kernels/kernels.h"
#include "tidegate/tools/replay/counting_backend.h"

namespace tidegate::tools {
namespace {

using Operation = AllocationList::Operation;

// One replay, in a runtime of its own.
class Replayer {
 public:
  Replayer(const AllocationList& list, const ReplayOptions& options)
      : list_(list), options_(options), blocks_(list.blocks.size()) {}
  Replayer(const Replayer&) = delete;
  Replayer& operator=(const Replayer&) = delete;

  // A replay that stopped early still holds blocks.
  ~Replayer() {
    if (!runtime_) return;
    for (const Block& block : blocks_) runtime_->pool().Free(block.memory).IgnoreError();
    if (damaged_ != nullptr && Drain().ok()) {
      runtime_->backend().Free(runtime_->device(), damaged_, kTagSize).IgnoreError();
    }
  }

  absl::StatusOr<ReplayResult> Run(DeviceChoice device) {
    TG_RETURN_IF_ERROR(SetUp(std::move(device)));
    ReplayResult result;
    for (size_t pass = 0; pass < options_.passes; ++pass) {
      const uint64_t calls = backend_->calls();
      const absl::Duration start = Clock::Monotonic().Now();
      TG_RETURN_IF_ERROR(RunPass(pass));
      result.time = Clock::Monotonic().Now() - start;
      result.driver_calls = backend_->calls() - calls;
    }
    TG_RETURN_IF_ERROR(Drain());
    if (damaged_ != nullptr) TG_RETURN_IF_ERROR(ReportDamage());
    TG_RETURN_IF_ERROR(FailOnRaces(*runtime_));
    result.checked = runtime_->checker() != nullptr;
    const MemoryStats stats = runtime_->pool().stats();
    result.peak_live = stats.peak_live;
    result.peak_reserved = stats.peak_reserved;
    return result;
  }

 private:
  static constexpr Bytes kTagSize{sizeof(uint32_t)};

  struct Block {
    Allocation memory;
    // The stream that allocated the block.
    uint16_t stream = 0;
    // After this point, the block holds its pattern.
    Point written;

    std::span<std::byte> bytes() const { return {memory.data(), memory.size().count()}; }
  };

  absl::Status SetUp(DeviceChoice device) {
    // The tracer goes beneath the counter, so that its own calls are not counted.
    if (options_.tracer) device.backend = options_.tracer->Wrap(device.backend);
    device.backend = backend_ = std::make_shared<CountingBackend>(device.backend);
    TG_ASSIGN_OR_RETURN(runtime_, Runtime::Open(std::move(device), {.budget = options_.budget,
                                                                    .check = options_.check}));
    while (streams_.size() < list_.streams) {
      TG_ASSIGN_OR_RETURN(const Stream stream,
                          runtime_->NewStream(absl::StrCat("replay ", streams_.size())));
      streams_.push_back(stream);
    }
    if (!options_.verify || streams_.empty()) return absl::OkStatus();
    TG_RETURN_IF_ERROR(LoadKernels(runtime_->backend(), runtime_->device()));
    // The result of the checks is kept outside the pool under test, so its figures do not change.
    TG_ASSIGN_OR_RETURN(damaged_, runtime_->backend().Allocate(runtime_->device(), kTagSize));
    TG_RETURN_IF_ERROR(
        runtime_->backend().Fill(streams_[0].handle(), damaged_, std::byte{0}, kTagSize));
    return Drain();
  }

  absl::Status RunPass(size_t pass) {
    const size_t count = list_.operations.size();
    for (size_t i = 0; i < count; ++i) {
      const Operation& operation = list_.operations[i];
      TG_RETURN_IF_ERROR(operation.kind == Operation::Kind::kAllocate ? Allocate(operation)
                                                                      : Free(operation));
      if (i % 1024 == 0 && options_.progress) {
        options_.progress(static_cast<double>(pass * count + i) /
                          static_cast<double>(options_.passes * count));
      }
    }
    // Otherwise the time would leave out the checks, and their queue would grow with each pass.
    return options_.verify ? Drain() : absl::OkStatus();
  }

  absl::Status Allocate(const Operation& operation) {
    if (operation.size == 0_B) return absl::OkStatus();
    Block& block = blocks_[operation.block];
    const Stream& stream = streams_[operation.stream];
    TG_ASSIGN_OR_RETURN(block.memory,
                        runtime_->pool().Allocate(operation.size, stream, {.label = "replay"}));
    block.stream = operation.stream;
    if (!options_.verify) return absl::OkStatus();
    TG_RETURN_IF_ERROR(
        WritePattern(runtime_->backend(), stream.handle(), block.bytes(), operation.block + 1));
    DeclareWrite(runtime_->backend(), stream.handle(), block.memory.data(), operation.size);
    // Record, and do not just mark: waiting for a mark would order later work too, and hide a
    // fault.
    if (streams_.size() > 1) {
      TG_ASSIGN_OR_RETURN(block.written, runtime_->sync().Record(stream));
    }
    return absl::OkStatus();
  }

  // Each use comes just before the free, so only the pool's own ordering protects it from the
  // block's next owner.
  absl::Status Free(const Operation& operation) {
    if (operation.size == 0_B) return absl::OkStatus();
    for (const uint16_t stream : list_.blocks[operation.block].used_on) {
      TG_RETURN_IF_ERROR(Use(operation.block, stream));
    }
    TG_RETURN_IF_ERROR(Use(operation.block, operation.stream));
    return runtime_->pool().Free(std::exchange(blocks_[operation.block].memory, {}));
  }

  absl::Status Use(uint32_t index, uint16_t on) {
    const Block& block = blocks_[index];
    const Stream& stream = streams_[on];
    if (on != block.stream) {
      TG_RETURN_IF_ERROR(runtime_->pool().Use(block.memory, stream));
      TG_RETURN_IF_ERROR(runtime_->sync().Wait(stream, block.written));
    }
    // Declare the read even if no kernel runs, since the block's next owner must follow this
    // stream.
    if (runtime_->checker() != nullptr) {
      DeclareRead(runtime_->backend(), stream.handle(), block.memory.data(), block.memory.size());
    }
    if (!options_.verify) return absl::OkStatus();
    return CheckPattern(runtime_->backend(), stream.handle(), block.bytes(), index + 1,
                        reinterpret_cast<uint32_t*>(damaged_));
  }

  absl::Status Drain() {
    Fence all;
    for (const Stream& stream : streams_) all.Add(runtime_->sync().Mark(stream));
    return runtime_->sync().HostWait(all);
  }

  absl::Status ReportDamage() {
    TG_ASSIGN_OR_RETURN(const Blob result,
                        Blob::Wrap(runtime_->shared_sync(), streams_[0], damaged_, kTagSize));
    TG_ASSIGN_OR_RETURN(const HostBuffer copy,
                        HostBuffer::Adopt(runtime_->shared_sync(), std::vector<uint32_t>(1)));
    TG_RETURN_IF_ERROR(Copy(copy, result, streams_[0]));
    TG_ASSIGN_OR_RETURN(const ReadView view, copy.ReadOnHost());
    const uint32_t tag = *reinterpret_cast<const uint32_t*>(view.data());
    if (tag == 0) return absl::OkStatus();
    if (tag > list_.blocks.size()) return absl::DataLossError("verification failed: a stray write");
    return absl::DataLossError(absl::StrCat("verification failed: the block of line ",
                                            list_.blocks[tag - 1].line,
                                            " was overwritten while it was live"));
  }

  const AllocationList& list_;
  const ReplayOptions& options_;
  std::vector<Block> blocks_;
  std::shared_ptr<CountingBackend> backend_;
  std::unique_ptr<Runtime> runtime_;
  std::vector<Stream> streams_;
  // Device memory that takes the tag of a damaged block. Null unless verifying.
  std::byte* damaged_ = nullptr;
};

// What the pool needs depends on how it places blocks, so the only way to know is to try.
absl::Status FindSmallestBudget(const DeviceChoice& device, const AllocationList& list,
                                const ReplayOptions& asked) {
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, device.backend->DescribeDevice(device.device));
  const auto fits = [&](Bytes budget) -> absl::StatusOr<bool> {
    const ReplayOptions trial{.budget = budget, .passes = asked.passes};
    absl::Status status = Replayer(list, trial).Run(device).status();
    if (status.ok() || absl::IsResourceExhausted(status)) return status.ok();
    return status;
  };
  const std::string cause = absl::StrCat("the trace has ", list.peak_live, " live at once");

  // `fails` is known not to fit, and `works`, once it is set, is known to.
  Bytes fails = std::max(RoundDown(asked.budget, info.granule),
                         RoundDown(list.peak_live - 1_B, info.granule));
  Bytes works;
  for (Bytes step = info.granule; works != fails + info.granule; step = step * 2) {
    if (works == 0_B && fails + info.granule > info.memory) {
      return DeviceTooSmall("the trace", info, list.peak_live, cause);
    }
    const Bytes budget = works == 0_B ? std::min(fails + step, RoundDown(info.memory, info.granule))
                                      : RoundDown((fails + works) / 2, info.granule);
    TG_ASSIGN_OR_RETURN(const bool enough, fits(budget));
    (enough ? works : fails) = budget;
  }
  return BudgetTooSmall(asked.budget, works, cause, AdviseBudget(works));
}

}  // namespace

absl::StatusOr<ReplayResult> ReplayAllocations(const DeviceChoice& device,
                                               const AllocationList& list,
                                               const ReplayOptions& options) {
  // A run that cannot fit still shows a tracer what filled the budget.
  if (options.budget >= list.peak_live || options.tracer) {
    absl::StatusOr<ReplayResult> result = Replayer(list, options).Run(device);
    if (!absl::IsResourceExhausted(result.status())) return result;
  }
  return FindSmallestBudget(device, list, options);
}

}  // namespace tidegate::tools
