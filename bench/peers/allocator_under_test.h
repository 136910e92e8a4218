// What the benchmark asks of an allocator. Each one is reached through these virtual calls.
//
// The shims include it, so it needs only the standard library. A process has one allocator at a
// time, which gives all of its memory back when it ends. Threads may call it at once about
// different slots.

#ifndef TIDEGATE_BENCH_PEERS_ALLOCATOR_UNDER_TEST_H_
#define TIDEGATE_BENCH_PEERS_ALLOCATOR_UNDER_TEST_H_

#include <cstddef>
#include <cstdint>
#include <optional>

namespace tidegate::peers {

struct Block {
  size_t size = 0;
  // Where the allocator keeps its own handle while the block is live.
  uint32_t slot = 0;
  // The stream that allocates it and frees it.
  uint16_t stream = 0;
};

struct Setup {
  size_t slots = 0;
  size_t streams = 0;
  // Whether stream 0 is CUDA's default stream.
  bool on_default_stream = true;
  std::optional<size_t> budget;
};

class AllocatorUnderTest {
 public:
  virtual ~AllocatorUnderTest() = default;

  // Null if the block does not fit. Any other failure ends the process.
  virtual void* Allocate(const Block& block) = 0;
  // A dependency edge: later work on `then` follows the work so far on `first`.
  virtual void Order(uint16_t first, uint16_t then) = 0;
  // Announces that `stream`, which follows the block's own, uses the block too.
  virtual void Share(const Block& /*block*/, uint16_t /*stream*/) {}
  // Comes just before Free() for each such stream, for those who must order the free themselves.
  virtual void Join(const Block& /*block*/, uint16_t /*stream*/) {}
  virtual void Free(const Block& block) = 0;

  virtual void* NativeStream(uint16_t stream) = 0;
  // Unset for a pool that was reserved beforehand, which is judged by its high-water mark.
  virtual std::optional<size_t> PeakReserved() = 0;
};

// What a shim exports. The caller owns the result.
extern "C" AllocatorUnderTest* NewAllocator(const Setup& setup);

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_ALLOCATOR_UNDER_TEST_H_
