// The kernels that the stand-in can run, and its modules.
//
// It runs a kernel's body on the processor, which tests the arithmetic and the launch but not the
// compiled kernel. Device addresses are translated only where they stand in the parameters.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_KERNELS_H_
#define TIDEGATE_TESTS_FAKE_CUDA_KERNELS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tidegate/tests/fake_cuda/control.h"

namespace tidegate::fake_cuda {

struct KernelBody {
  std::string_view name;
  size_t parameter_size;
  void (*run)(const void* parameters, uint64_t threads);
};

std::span<const KernelBody> KernelBodies();

// REQUIRES: the driver's mutex is held.
void ResetModules(int device);
void CountModules(Usage& usage);

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_KERNELS_H_
