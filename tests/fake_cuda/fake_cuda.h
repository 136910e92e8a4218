// The CUDA backend over a stand-in driver, for tests on machines with no GPU.
//
// The stand-in is a libcuda.so.1 that shares no code with the backend. Its streams are threads, its
// device addresses fault on the processor, and it aborts with a message on whatever the real driver
// would reject as misuse or leaves undefined. As on a GPU, a copy to pageable memory blocks the
// caller, and releasing a context waits for its streams. A graph runs in the worst order that its
// edges allow. A process has one stand-in.
//
// Any other program uses it by having its folder in LD_LIBRARY_PATH. In a bundle, it is in a
// folder named stand-in, beside or above the test.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_FAKE_CUDA_H_
#define TIDEGATE_TESTS_FAKE_CUDA_FAKE_CUDA_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/cuda/cuda_backend.h"
#include "tidegate/tests/fake_cuda/control.h"

namespace tidegate::test {

// The absolute path of the stand-in.
std::string FakeCudaPath();

fake_cuda::Control& FakeCuda();

// Configures the stand-in afresh and opens a backend over it.
absl::StatusOr<std::shared_ptr<Backend>> OpenFakeCuda(const fake_cuda::Options& driver = {},
                                                      CudaOptions options = {});

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_FAKE_CUDA_FAKE_CUDA_H_
