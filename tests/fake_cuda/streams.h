// The stand-in's streams, each a thread with a queue. REQUIRES: the driver's mutex is held.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_
#define TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_

#include <functional>

#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::fake_cuda {

// `work` runs later, without the mutex. It is destroyed with the mutex held, before any event shows
// it as complete. The stream must belong to the current context.
void Enqueue(CUstream handle, std::function<void()> work);

// These two let go of the mutex while they wait.
void Synchronize(CUstream handle);
void DrainStreams(int device);

void ResetStreams(int device);
void CountStreams(Usage& usage);

void SetCapturing(CUstream handle, bool capturing);
bool AnyStreamIsCapturing();

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_
