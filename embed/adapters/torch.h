// Tidegate's pool as PyTorch's pluggable CUDA allocator. These functions are in libtidegate.so,
// for C++ programs. Python's tidegate.torch.install_allocator() replaces more than hooks can.
//
// Attach a runtime for each device, and give PyTorch every function below. A hook that is not set
// does nothing, so without tg_torch_record_stream() memory is reused while a stream still needs it.
//
// Only PyTorch, or other C++, may call the hooks. They have no status to return, and PyTorch would
// put a null result into a tensor, so they throw std::runtime_error.
//
// An allocation and its free cost what the C interface's do. Thread-safe.

#ifndef TIDEGATE_EMBED_ADAPTERS_TORCH_H_
#define TIDEGATE_EMBED_ADAPTERS_TORCH_H_

// NOLINTBEGIN(modernize-*,readability-identifier-naming): this is C.

#include <stddef.h>

#include "tidegate/tidegate.h"

#ifdef __cplusplus
extern "C" {
#endif

// What a cudaStream_t points to.
struct CUstream_st;

// Serves PyTorch's allocations on the runtime's device from its pool. Leave the runtime open, also
// at exit: tensors outlive the interpreter. A runtime that was attached earlier for the device can
// be replaced only if it is closed or has no live memory, and not while PyTorch allocates.
tg_status tg_torch_attach(tg_runtime* runtime);

// The two for CUDAPluggableAllocator's constructor. The second never throws.
void* tg_torch_alloc(size_t size, int device, struct CUstream_st* stream);
void tg_torch_free(void* address, size_t size, int device, struct CUstream_st* stream);

// For set_record_stream_fn. Like PyTorch's own, it ignores memory from elsewhere.
void tg_torch_record_stream(void* address, struct CUstream_st* stream);
// For set_reset_fn, which torch.cuda.empty_cache() calls.
void tg_torch_empty_cache(void);
// For set_memory_fraction_fn. It replaces the device's budget.
void tg_torch_set_memory_fraction(double fraction, int device);
// For set_begin_allocate_to_pool, whose arguments it ignores. It refuses a CUDA graph before the
// capture begins, because PyTorch names neither the streams that join it nor those that launch it.
void tg_torch_refuse_capture(void);

#ifdef __cplusplus
}
#endif

// NOLINTEND(modernize-*,readability-identifier-naming)

#endif  // TIDEGATE_EMBED_ADAPTERS_TORCH_H_
