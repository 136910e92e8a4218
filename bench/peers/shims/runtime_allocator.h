// What the shims have in common: streams of the CUDA runtime, and the edges between them.

#ifndef TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_ALLOCATOR_H_
#define TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_ALLOCATOR_H_

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <utility>
#include <vector>

#include "tidegate/bench/peers/allocator_under_test.h"

namespace tidegate::peers {

[[noreturn]] inline void Fail(const char* why) {
  std::fprintf(stderr, "peers: %s\n", why);
  std::_Exit(1);
}

inline void Must(cudaError_t error) {
  if (error != cudaSuccess) [[unlikely]]
    Fail(cudaGetErrorString(error));
}

// The streams that `setup` asks for. They are left to the end of the process.
inline std::vector<cudaStream_t> NewStreams(const Setup& setup) {
  std::vector<cudaStream_t> streams(setup.streams);
  for (size_t i = setup.on_default_stream ? 1 : 0; i < streams.size(); ++i)
    Must(cudaStreamCreateWithPriority(&streams[i], cudaStreamNonBlocking, 0));
  return streams;
}

class RuntimeAllocator : public AllocatorUnderTest {
 public:
  explicit RuntimeAllocator(std::vector<cudaStream_t> streams)
      : streams_(std::move(streams)), events_(streams_.size()) {
    for (cudaEvent_t& event : events_)
      Must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }
  ~RuntimeAllocator() override {
    for (cudaEvent_t event : events_) Must(cudaEventDestroy(event));
  }

  void Order(uint16_t first, uint16_t then) final {
    Must(cudaEventRecord(events_[first], streams_[first]));
    Must(cudaStreamWaitEvent(streams_[then], events_[first], 0));
  }
  // A stream-ordered free is safe once its stream has waited for the block's other users.
  void Join(const Block& block, uint16_t stream) override { Order(stream, block.stream); }
  void* NativeStream(uint16_t stream) final { return streams_[stream]; }

 protected:
  cudaStream_t StreamOf(const Block& block) const { return streams_[block.stream]; }

 private:
  std::vector<cudaStream_t> streams_;
  std::vector<cudaEvent_t> events_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_ALLOCATOR_H_
