// How the benchmark steers the stand-in, and reads its counts.
//
// The stand-in is one library that is both the CUDA driver and the CUDA runtime. Its calls do no
// work and its memory is only addresses. Time is the number of operations that the benchmark has
// made, so a lag is the same for a fast allocator as for a slow one.

#ifndef TIDEGATE_BENCH_PEERS_STAND_IN_CONTROL_H_
#define TIDEGATE_BENCH_PEERS_STAND_IN_CONTROL_H_

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace tidegate::peers {

enum class Call : uint8_t {
  // Makes, records, queries or destroys an event.
  kEvent,
  // Makes a stream wait.
  kWait,
  // Reads or sets the thread's context, device or capture mode, or asks if a stream is capturing.
  kContext,
  // Makes a physical allocation for mapping.
  kCreate,
  kUnmap,
  kOther,
};

using CallCounts = std::array<uint64_t, static_cast<size_t>(Call::kOther) + 1>;

struct StandInControl {
  std::atomic<uint64_t>* now;
  // An event on the stream completes this many operations after it was recorded.
  void (*set_lag)(void* stream, uint64_t operations);
  CallCounts (*calls_of_this_thread)();
  CallCounts (*calls_of_all_threads)();
};

extern "C" const StandInControl* GetStandInControl();

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_STAND_IN_CONTROL_H_
