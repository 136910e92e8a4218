// What the peers have in common: streams of the CUDA runtime, and a pointer for each block.

#ifndef TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_CONTESTANT_H_
#define TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_CONTESTANT_H_

#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "tidegate/bench/peers/contestant.h"

namespace tidegate::peers {

inline void Must(cudaError_t error) {
  if (error == cudaSuccess) [[likely]]
    return;
  std::fprintf(stderr, "peers: %s\n", cudaGetErrorString(error));
  std::_Exit(1);
}

class RuntimeContestant : public Contestant {
 public:
  explicit RuntimeContestant(const Setup& setup) : pointers_(setup.slots), lanes_(setup.streams) {
    for (Lane& lane : lanes_) {
      Must(cudaStreamCreateWithPriority(&lane.stream, cudaStreamNonBlocking, 0));
      Must(cudaEventCreateWithFlags(&lane.event, cudaEventDisableTiming));
    }
  }

  void Share(const Block& block, uint16_t stream) override { Order(block.stream, stream); }
  // A stream-ordered free is safe once its stream has waited for the block's other users.
  void Join(const Block& block, uint16_t stream) override { Order(stream, block.stream); }
  void* NativeStream(uint16_t stream) final { return lanes_[stream].stream; }

 protected:
  void*& PointerOf(const Block& block) { return pointers_[block.slot]; }
  cudaStream_t StreamOf(const Block& block) const { return lanes_[block.stream].stream; }

 private:
  struct Lane {
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
  };

  void Order(uint16_t first, uint16_t then) {
    Must(cudaEventRecord(lanes_[first].event, lanes_[first].stream));
    Must(cudaStreamWaitEvent(lanes_[then].stream, lanes_[first].event, 0));
  }

  std::vector<void*> pointers_;
  std::vector<Lane> lanes_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_SHIMS_RUNTIME_CONTESTANT_H_
