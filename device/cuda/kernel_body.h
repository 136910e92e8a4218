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

#include <cstdint>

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

#endif  // TIDEGATE_DEVICE_CUDA_KERNEL_BODY_H_
