// Lets one function be a kernel on both the GPU and the CPU. It needs no CUDA header.
//
//   // scale.h
//   TG_HOST_DEVICE void Scale(const ScaleParameters& p, uint64_t thread, uint64_t threads) {
//     for (uint64_t i = thread; i < p.count; i += threads) p.values[i] *= p.factor;
//   }
//
//   // scale.cu, built by tg_cuda_kernel() in build/cuda.bzl
//   TG_CUDA_ENTRY_POINT(tg_scale, ScaleParameters, Scale)
//
// The body is called once for each `thread` below `threads`, in any order or all at once, so its
// calls cannot wait for each other.

#ifndef TIDEGATE_DEVICE_CUDA_KERNEL_BODY_H_
#define TIDEGATE_DEVICE_CUDA_KERNEL_BODY_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__

#define TG_HOST_DEVICE __host__ __device__ inline

// Defines the entry point that Kernel::name names.
#define TG_CUDA_ENTRY_POINT(name, Parameters, Body)                   \
  extern "C" __global__ void name(const Parameters parameters) {      \
    Body(parameters, uint64_t{blockIdx.x} * blockDim.x + threadIdx.x, \
         uint64_t{gridDim.x} * blockDim.x);                           \
  }

#else

#define TG_HOST_DEVICE inline

#endif  // __CUDACC__

namespace tidegate {

// Neighbouring elements that a GPU's thread reads or writes in accesses of 16 bytes, or in one.
template <typename T, size_t kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  static TG_HOST_DEVICE bool IsAligned(const void* address) {
    return reinterpret_cast<uintptr_t>(address) % alignof(Pack) == 0;
  }

  // REQUIRES: the address is aligned, here and below.
  static TG_HOST_DEVICE Pack Load(const void* from) {
#ifdef __CUDA_ARCH__
    return *static_cast<const Pack*>(from);
#else
    Pack pack;
    std::memcpy(&pack, from, sizeof(pack));
    return pack;
#endif
  }

  TG_HOST_DEVICE void Store(void* to) const {
#ifdef __CUDA_ARCH__
    *static_cast<Pack*>(to) = *this;
#else
    std::memcpy(to, this, sizeof(Pack));
#endif
  }

  std::array<T, kCount> items;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_CUDA_KERNEL_BODY_H_
