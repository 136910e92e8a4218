// Makes mimalloc the process's malloc when it is preloaded. conda-forge builds mimalloc without its
// own override, so preloading that library alone would leave glibc's in place.

#include <mimalloc-new-delete.h>
#include <mimalloc.h>

#include <cstddef>

extern "C" {

void* malloc(size_t size) noexcept { return mi_malloc(size); }
void* calloc(size_t count, size_t size) noexcept { return mi_calloc(count, size); }
void* realloc(void* block, size_t size) noexcept { return mi_realloc(block, size); }
void free(void* block) noexcept { mi_free(block); }
size_t malloc_usable_size(void* block) noexcept { return mi_usable_size(block); }

int posix_memalign(void** block, size_t alignment, size_t size) noexcept {
  return mi_posix_memalign(block, alignment, size);
}
void* aligned_alloc(size_t alignment, size_t size) noexcept {
  return mi_aligned_alloc(alignment, size);
}
void* memalign(size_t alignment, size_t size) noexcept { return mi_memalign(alignment, size); }
void* valloc(size_t size) noexcept { return mi_valloc(size); }
void* pvalloc(size_t size) noexcept { return mi_pvalloc(size); }

}  // extern "C"
