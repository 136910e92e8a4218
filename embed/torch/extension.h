// Tidegate's native extension for PyTorch: the pool as its CPU and CUDA allocator, and the pager.
//
// It is C++ over the C interface, and is built for one minor version of PyTorch at a time, as three
// libraries: from cpu/, from cuda/, and from pager/ with total/. Python's tidegate.torch loads
// them. A function that can fail returns null, or a message that is valid until the calling
// thread's next call. The third library's functions are in the exports.h of its two folders.
//
// An allocator cannot be removed, and its runtimes must stay open: tensors outlive the interpreter.

#ifndef TIDEGATE_EMBED_TORCH_EXTENSION_H_
#define TIDEGATE_EMBED_TORCH_EXTENSION_H_

#include <cstdint>

#include "tidegate/tidegate.h"

#pragma GCC visibility push(default)
extern "C" {

// Serves PyTorch's CPU tensors from the pool of a host runtime. In the child of a fork, new tensors
// come from PyTorch's own allocator, unless the child installs a runtime of its own.
const char* tg_pytorch_install_cpu(tg_runtime* runtime);

// Serves each visible GPU from the pool of its runtime, by index. Open them with lazy foreign
// streams and an alignment of 512. PyTorch's own allocator keeps the blocks that it has, and serves
// a GPU whose runtime is null. No GPU is started before its first allocation.
const char* tg_pytorch_install_cuda(tg_runtime* const* runtimes, int32_t count);

// These two give an installed allocator's Supply for one device, through which a total oversees it.
void* tg_pytorch_cpu_supply();
void* tg_pytorch_cuda_supply(int32_t device);

// The rest of the allocators' functions come in pairs too, and REQUIRE that theirs is installed.

// Sets the tag of the calling thread's allocations. An empty one is none.
const char* tg_pytorch_cpu_set_tag(const char* tag);
const char* tg_pytorch_cuda_set_tag(const char* tag);
// tg_tag_pause() and tg_tag_resume() on each device that has the tag. A pause waits for all GPUs.
const char* tg_pytorch_cpu_pause(const char* tag, int32_t keep);
const char* tg_pytorch_cuda_pause(const char* tag, int32_t keep);
const char* tg_pytorch_cpu_resume(const char* tag);
const char* tg_pytorch_cuda_resume(const char* tag);

// The pool's functions of these names, over a device's pool and its tags together. The CPU's take
// no notice of `device`.
const char* tg_pytorch_cpu_stats(int32_t device, tg_memory_stats* stats);
const char* tg_pytorch_cuda_stats(int32_t device, tg_memory_stats* stats);
const char* tg_pytorch_cpu_reset_peaks(int32_t device);
const char* tg_pytorch_cuda_reset_peaks(int32_t device);
const char* tg_pytorch_cpu_trim(int32_t device);
const char* tg_pytorch_cuda_trim(int32_t device);

// Call it before sharing a c10::StorageImpl with another process. CUDA's IPC cannot export the
// pool's memory, so this moves the contents to a block of PyTorch's own allocator.
const char* tg_pytorch_make_shareable(void* storage);

}  // extern "C"
#pragma GCC visibility pop

#endif  // TIDEGATE_EMBED_TORCH_EXTENSION_H_
