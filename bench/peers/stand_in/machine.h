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

// What CUDA keeps for each thread. A new one has no context, and is in the global capture mode.
void* PrimaryContext();
void* CurrentContext();
void SetCurrentContext(void* context);
void PushContext(void* context);
void* PopContext();
// Returns the mode that the thread had.
int ExchangeCaptureMode(int mode);

// Addresses that nothing backs, and that are never used again.
uintptr_t NewAddresses(size_t size);

void* NewStream();
void* NewEvent();
void DeleteEvent(void* event);
void Record(void* event, void* stream);
void Wait(void* stream, void* event);
bool IsComplete(void* event);
// Time stands still while the benchmark's thread waits, so these refuse to wait for a lag.
void Synchronize(void* stream);
void SynchronizeDevice();

// For a call that would change a figure if it were only pretended.
[[noreturn]] void Unsupported(const char* name);

}  // namespace tidegate::peers::machine

#endif  // TIDEGATE_BENCH_PEERS_STAND_IN_MACHINE_H_
