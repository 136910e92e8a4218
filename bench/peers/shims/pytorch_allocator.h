// Whichever allocator PyTorch has, called as PyTorch calls it for a tensor: allocate() on the
// thread's current stream, recordStream(), and the deleter of the DataPtr.

#ifndef TIDEGATE_BENCH_PEERS_SHIMS_PYTORCH_ALLOCATOR_H_
#define TIDEGATE_BENCH_PEERS_SHIMS_PYTORCH_ALLOCATOR_H_

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "tidegate/bench/peers/shims/runtime_allocator.h"

// libtorch_cuda would call it. The library exports it, but no header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*function)(DeviceIndex));
}  // namespace c10::cuda::_internal

namespace tidegate::peers {

// Does what torch.cuda.init() does for the allocator.
inline void StartPyTorch() {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  c10::cuda::CUDACachingAllocator::init(c10::cuda::device_count());
}

class PyTorchAllocator final : public RuntimeAllocator {
 public:
  // REQUIRES: StartPyTorch() has been called.
  explicit PyTorchAllocator(const Setup& setup) : PyTorchAllocator(setup, TakeStreams(setup)) {}

  // A process has one allocator, which the next trial must find as good as new.
  ~PyTorchAllocator() override {
    blocks_.clear();
    Must(cudaDeviceSynchronize());
    Allocator().emptyCache();
    Allocator().resetPeakStats(0);
    if (has_budget_) Allocator().setMemoryFraction(1.0, 0);
  }

  void* Allocate(const Block& block) override {
    if (block.stream != current_stream_) [[unlikely]]
      Select(block.stream);
    try {
      return (blocks_[block.slot] = Allocator().allocate(block.size)).get();
    } catch (const c10::OutOfMemoryError&) {
      return nullptr;
    }
  }

  void Share(const Block& block, uint16_t stream) override {
    Allocator().recordStream(blocks_[block.slot], streams_[stream]);
  }
  void Join(const Block&, uint16_t) override {}

  void Free(const Block& block) override { blocks_[block.slot].clear(); }

  std::optional<size_t> PeakReserved() override {
    constexpr auto kAll = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    return Allocator().getDeviceStats(0).reserved_bytes[kAll].peak;
  }

 private:
  using Streams = std::vector<c10::cuda::CUDAStream>;

  PyTorchAllocator(const Setup& setup, Streams streams)
      : RuntimeAllocator({streams.begin(), streams.end()}),
        streams_(std::move(streams)),
        blocks_(setup.slots),
        has_budget_(setup.budget.has_value()) {
    Select(0);
    if (!has_budget_) return;
    size_t free = 0;
    size_t total = 0;
    Must(cudaMemGetInfo(&free, &total));
    Allocator().setMemoryFraction(std::min(1.0, static_cast<double>(*setup.budget) / total), 0);
  }

  // The default stream, and then those that torch.cuda.Stream() would give.
  static Streams TakeStreams(const Setup& setup) {
    Streams streams;
    if (setup.on_default_stream) streams.push_back(c10::cuda::getDefaultCUDAStream(0));
    while (streams.size() < setup.streams)
      streams.push_back(c10::cuda::getStreamFromPool(/*isHighPriority=*/false, 0));
    return streams;
  }

  static c10::cuda::CUDACachingAllocator::CUDAAllocator& Allocator() {
    return *c10::cuda::CUDACachingAllocator::get();
  }

  // torch.cuda.set_stream().
  void Select(uint16_t stream) {
    c10::cuda::setCurrentCUDAStream(streams_[stream]);
    current_stream_ = stream;
  }

  [[gnu::tls_model("initial-exec")]] static inline thread_local int current_stream_ = -1;

  Streams streams_;
  std::vector<c10::DataPtr> blocks_;
  const bool has_budget_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_SHIMS_PYTORCH_ALLOCATOR_H_
