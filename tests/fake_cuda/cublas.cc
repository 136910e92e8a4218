// A stand-in libcublas.so.13, with the calls that examples/cublas makes. It launches kernels on the
// stand-in driver, so its work is asynchronous and its pointers are checked, as any kernel's are.

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "tidegate/tests/fake_cuda/blas_body.h"

namespace tidegate::fake_cuda {
namespace {

// Values of cublasStatus_t.
constexpr int kSuccess = 0;
constexpr int kInvalidValue = 7;
constexpr int kNotSupported = 15;

// As much of a fatbin as the stand-in driver reads.
constexpr struct {
  uint32_t magic = 0xBA55ED50;
  uint16_t version = 1;
  uint16_t header_size = 16;
  uint64_t size = sizeof(sections);
  char sections[40] = ".text.tg_test_gemm\0.text.tg_test_asum";
} kImage;

template <typename Pointer, typename... Arguments>
void Call(const char* name, int version, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto lookup =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(driver, "cuGetProcAddress_v2"));
  void* function = nullptr;
  if (lookup != nullptr)
    lookup(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  if (function == nullptr || reinterpret_cast<Pointer>(function)(arguments...) != CUDA_SUCCESS) {
    std::fprintf(stderr, "stand-in cuBLAS: %s failed\n", name);
    std::abort();
  }
}
#define TG_CALL(name, version, ...) \
  Call<PFN_cu##name##_v##version>("cu" #name, version, __VA_ARGS__)

struct Handle {
  CUmodule module = nullptr;
  CUfunction gemm = nullptr;
  CUfunction asum = nullptr;
  CUstream stream = nullptr;
  bool scalars_on_device = false;
};

template <typename Parameters>
int Launch(CUfunction kernel, CUstream stream, Parameters parameters) {
  size_t size = sizeof(parameters);
  std::array<void*, 5> extra = {CU_LAUNCH_PARAM_BUFFER_POINTER, &parameters,
                                CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  TG_CALL(LaunchKernel, 4000, kernel, 1, 1, 1, 1, 1, 1, 0, stream, nullptr, extra.data());
  return kSuccess;
}

GemmParameters::Operand Operand(const float* values, int transposed, uint64_t leading) {
  return {values, transposed != 0 ? leading : 1, transposed != 0 ? 1 : leading};
}

}  // namespace

// NOLINTBEGIN(readability-non-const-parameter, misc-use-internal-linkage): cuBLAS's interface.
extern "C" {

// As the CUDA runtime would, it leaves the first device's primary context current.
int cublasCreate_v2(void** result) {
  auto handle = std::make_unique<Handle>();
  CUcontext context = nullptr;
  TG_CALL(Init, 2000, 0);
  TG_CALL(DevicePrimaryCtxRetain, 7000, &context, 0);
  TG_CALL(CtxPushCurrent, 4000, context);
  TG_CALL(ModuleLoadData, 2000, &handle->module, &kImage);
  TG_CALL(ModuleGetFunction, 2000, &handle->gemm, handle->module, "tg_test_gemm");
  TG_CALL(ModuleGetFunction, 2000, &handle->asum, handle->module, "tg_test_asum");
  *result = handle.release();
  return kSuccess;
}

int cublasDestroy_v2(void* opaque) {
  const std::unique_ptr<Handle> handle(static_cast<Handle*>(opaque));
  CUcontext context = nullptr;
  TG_CALL(ModuleUnload, 2000, handle->module);
  TG_CALL(CtxPopCurrent, 4000, &context);
  TG_CALL(DevicePrimaryCtxRelease, 11000, 0);
  return kSuccess;
}

int cublasSetStream_v2(void* handle, CUstream stream) {
  static_cast<Handle*>(handle)->stream = stream;
  return kSuccess;
}

int cublasSetPointerMode_v2(void* handle, int mode) {
  static_cast<Handle*>(handle)->scalars_on_device = mode == 1;
  return kSuccess;
}

int cublasSgemm_v2(void* opaque, int transa, int transb, int m, int n, int k, const float* alpha,
                   const float* a, int lda, const float* b, int ldb, const float* beta, float* c,
                   int ldc) {
  const Handle& handle = *static_cast<Handle*>(opaque);
  if (handle.scalars_on_device) return kNotSupported;
  if (m < 0 || n < 0 || k < 0 || lda < (transa != 0 ? k : m) || ldb < (transb != 0 ? n : k) ||
      ldc < m) {
    return kInvalidValue;
  }
  const auto wide = [](int size) { return static_cast<uint64_t>(size); };
  return Launch(handle.gemm, handle.stream,
                GemmParameters{Operand(a, transa, lda), Operand(b, transb, ldb), c, wide(ldc),
                               wide(m), wide(n), wide(k), *alpha, *beta});
}

int cublasDasum_v2(void* opaque, int n, const double* x, int incx, double* result) {
  const Handle& handle = *static_cast<Handle*>(opaque);
  if (!handle.scalars_on_device || n < 1 || incx < 1) return kNotSupported;
  return Launch(handle.asum, handle.stream,
                AsumParameters{x, static_cast<uint64_t>(n), static_cast<uint64_t>(incx), result});
}

}  // extern "C"
// NOLINTEND(readability-non-const-parameter, misc-use-internal-linkage)

}  // namespace tidegate::fake_cuda
