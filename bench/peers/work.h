// What the contestants are given to do. All of it is made beforehand, and is the same for each.

#ifndef TIDEGATE_BENCH_PEERS_WORK_H_
#define TIDEGATE_BENCH_PEERS_WORK_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tidegate/bench/peers/contestant.h"
#include "tidegate/tools/trace.h"

namespace tidegate::peers {

struct Step {
  enum class Kind : uint8_t { kAllocate, kShare, kJoin, kFree };

  Block block;
  Kind kind = Kind::kAllocate;
  // For kShare and kJoin.
  uint16_t other_stream = 0;
};

using Steps = std::vector<Step>;

struct Work {
  // Runs once, and is not measured.
  Steps before;
  // One for each thread. It ends as it began, unless `repeats` is false.
  std::vector<Steps> passes;
  bool repeats = true;
  size_t slots = 0;
  size_t streams = 0;
  // By how many allocations and frees the last stream lags.
  uint64_t lag = 0;
};

size_t CountSteps(const Steps& steps, Step::Kind kind);

// Each thread replays the whole trace, on streams of its own. Empty blocks are left out.
Work Replay(const tools::Trace& trace, size_t threads = 1);

// A random tenth of the blocks is also used on one more stream.
Work ReplayWithLaggingStream(tools::Trace trace, uint64_t lag);

// Small blocks are allocated first and stay live. With `holes`, each has a free one after it.
Work OverLiveBlocks(Work work, size_t count, bool holes);

// Again and again, a random one of `live` blocks is freed and one of a new size takes its place.
Work RandomFrees(size_t live);

// It frees every other one of equal blocks, and then asks for blocks that no hole can take. An
// allocator that keeps the holes' memory needs half as much again as the peak of live bytes.
tools::Trace TraceThatNeedsUnmapping();

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_WORK_H_
