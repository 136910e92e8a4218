// The device behind both faces of the stand-in. It takes no lock; a stream or an event is written
// by one thread at a time.

#ifndef TIDEGATE_BENCH_PEERS_STAND_IN_MACHINE_H_
#define TIDEGATE_BENCH_PEERS_STAND_IN_MACHINE_H_

#include <cstddef>
#include <cstdint>

#include "tidegate/bench/peers/stand_in/control.h"

namespace tidegate::peers::machine {

inline constexpr size_t kMemory = size_t{80} << 30;
inline constexpr size_t kGranule = size_t{2} << 20;
inline constexpr int kVersion = 13000;

void Count(Call call);

// Addresses that nothing backs, and that are never used again.
uintptr_t NewAddresses(size_t size);

void* NewStream();
void* NewEvent();
void DeleteEvent(void* event);
void Record(void* event, void* stream);
void Wait(void* stream, void* event);
bool IsComplete(void* event);

// For a call that would change a figure if it were only pretended.
[[noreturn]] void Unsupported(const char* name);

}  // namespace tidegate::peers::machine

#endif  // TIDEGATE_BENCH_PEERS_STAND_IN_MACHINE_H_
