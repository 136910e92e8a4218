// A function that runs on a stream, in one form for each kind of backend.
//
// A kernel lives beside the code that owns it and is defined once, with static lifetime. It takes
// one trivially copyable struct of parameters, which is copied at the launch.

#ifndef TIDEGATE_DEVICE_KERNEL_H_
#define TIDEGATE_DEVICE_KERNEL_H_

#include <cstdint>

namespace tidegate {

struct Kernel {
  // The name of its `extern "C"` entry point in `cuda_image`.
  const char* name = nullptr;
  // The form that runs on the CPU: one call does the work of the whole grid. It must not call the
  // library.
  void (*host)(const void* parameters) = nullptr;
  // A fatbin, or null for a kernel that has no CUDA form.
  const void* cuda_image = nullptr;
};

// The one-dimensional grid of a CUDA launch. The host form ignores it.
struct Grid {
  uint32_t blocks = 1;
  uint32_t threads_per_block = 1;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_KERNEL_H_
