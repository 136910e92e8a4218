// What the allocators are given to do. All of it is made beforehand, and is the same for each.

#ifndef TIDEGATE_BENCH_PEERS_WORK_H_
#define TIDEGATE_BENCH_PEERS_WORK_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tidegate/bench/peers/allocator_under_test.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::peers {

struct Step {
  enum class Kind : uint8_t { kAllocate, kOrder, kShare, kJoin, kFree };

  Block block;
  Kind kind = Kind::kAllocate;
  // For kOrder, kShare and kJoin.
  uint16_t other_stream = 0;
};

using Steps = std::vector<Step>;

struct Work {
  struct Shape {
    size_t slots = 0;
    size_t streams = 0;
    // Whether stream 0 is CUDA's default stream, on which nearly every program runs.
    bool on_default_stream = true;
    // Whether a pass ends as it began.
    bool repeats = true;
    // By how many allocations and frees the last stream lags.
    uint64_t lag = 0;
  };

  Shape shape;
  // Runs once, and is not measured.
  Steps before;
  // One for each thread.
  std::vector<Steps> passes;
};

size_t CountSteps(const Steps& steps, Step::Kind kind);

// Each thread replays the whole trace, on streams of its own. Empty blocks are left out.
Work Replay(const tools::AllocationList& trace, size_t threads = 1);

// A random one in `one_in` of the blocks is also used on one more stream.
Work ReplayWithLaggingStream(tools::AllocationList trace, uint64_t lag, size_t one_in);

// Allocates as many blocks of `size` as fit in `total`, and frees none.
Work Growth(size_t size, size_t total);

// Small blocks are allocated first and stay live. With `holes`, each has a free one after it.
Work OverLiveBlocks(Work work, size_t count, bool holes);

// Again and again, a random one of `live` blocks is freed and one of a new size takes its place.
Work RandomFrees(size_t live);

// It frees every other one of equal blocks, and then asks for blocks that no hole can take. An
// allocator that keeps the holes' memory needs half as much again as the peak of live bytes.
tools::AllocationList TraceThatNeedsUnmapping();

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_WORK_H_
