#include "tidegate/examples/cublas/cublas.h"

#include <dlfcn.h>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::examples {

template <typename... Arguments>
absl::Status Cublas::Function<Arguments...>::operator()(Arguments... arguments) const {
  const int status = pointer(arguments...);
  if (status == 0) return absl::OkStatus();
  return absl::InternalError(absl::StrCat(name, " failed with cublasStatus_t ", status));
}

absl::StatusOr<std::unique_ptr<Cublas>> Cublas::Open() {
  // It is never closed, because its work may outlast this object.
  void* library = dlopen("libcublas.so.13", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    const char* reason = dlerror();
    return absl::NotFoundError(absl::StrCat(
        "cannot load cuBLAS: ", reason, ". Install it, and name its folder in LD_LIBRARY_PATH."));
  }
  const auto resolve = [&](auto& function) {
    function.pointer = reinterpret_cast<decltype(function.pointer)>(dlsym(library, function.name));
    if (function.pointer != nullptr) return absl::OkStatus();
    return absl::NotFoundError(absl::StrCat("libcublas.so.13 has no ", function.name));
  };
  auto cublas = absl::WrapUnique(new Cublas);
  TG_RETURN_IF_ERROR(resolve(cublas->create_));
  TG_RETURN_IF_ERROR(resolve(cublas->destroy_));
  TG_RETURN_IF_ERROR(resolve(cublas->set_stream_));
  TG_RETURN_IF_ERROR(resolve(cublas->set_pointer_mode_));
  TG_RETURN_IF_ERROR(resolve(cublas->dasum_));
  TG_RETURN_IF_ERROR(resolve(cublas->sgemm_));
  // On a thread with no context, cuBLAS takes cuda:0's primary context, which is Tidegate's too.
  Handle handle = nullptr;
  TG_RETURN_IF_ERROR(cublas->create_(&handle));
  cublas->handle_ = handle;
  return cublas;
}

Cublas::~Cublas() {
  if (handle_ != nullptr) destroy_(handle_).IgnoreError();
}

absl::Status Cublas::Prepare(const Stream& stream, PointerMode scalars) {
  TG_RETURN_IF_ERROR(set_stream_(handle_, stream.native()));
  return set_pointer_mode_(handle_, scalars);
}

absl::Status Cublas::Multiply(const Stream& stream, Operation op_a, Operation op_b, int m, int n,
                              int k, float alpha, const void* a, const void* b, float beta,
                              void* c) {
  TG_RETURN_IF_ERROR(Prepare(stream, kOnHost));
  return sgemm_(handle_, op_a, op_b, m, n, k, &alpha, static_cast<const float*>(a),
                op_a == kPlain ? m : k, static_cast<const float*>(b), op_b == kPlain ? k : n, &beta,
                static_cast<float*>(c), m);
}

absl::Status Cublas::SumMagnitudes(const Stream& stream, const double* values, int count,
                                   double* sum) {
  TG_RETURN_IF_ERROR(Prepare(stream, kOnDevice));
  return dasum_(handle_, count, values, 1, sum);
}

}  // namespace tidegate::examples
