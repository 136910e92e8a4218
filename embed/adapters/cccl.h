// A runtime's pool as a CCCL memory resource, which is what RMM and libcu++ take.
//
// It has both sets of names: those of CCCL 3.0, and those from 3.2 on. It needs C++17 and your own
// CCCL. Failures are thrown: std::bad_alloc when memory is short, or else std::runtime_error.
//
// Up to an alignment of 256 it costs what the C interface does. Above that it allocates that much
// more, and takes a lock. Thread-safe.

#ifndef TIDEGATE_EMBED_ADAPTERS_CCCL_H_
#define TIDEGATE_EMBED_ADAPTERS_CCCL_H_

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cuda/memory_resource>
#include <cuda/version>
#include <memory>
#include <mutex>
#include <new>
#include <stdexcept>
#include <unordered_map>

#include "tidegate/tidegate.h"

#if CCCL_VERSION < 3002000 && !defined(LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)
#error "Before CCCL 3.2, compile with -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE"
#endif

namespace tidegate {

// A resource equals its copies, and only they can free its memory.
class CcclResource {
 public:
  static constexpr std::size_t kAlignment = 256;

  // The runtime must stay open until all of the memory is freed.
  explicit CcclResource(tg_runtime* runtime) : runtime_(runtime) {}
  // There is no move, so there is no empty state.
  CcclResource(const CcclResource&) = default;
  CcclResource& operator=(const CcclResource&) = default;
  ~CcclResource() = default;

  // NOLINTBEGIN(readability-identifier-naming): CCCL's names.

  // For work submitted to `stream` from now on.
  void* allocate(cuda::stream_ref stream, std::size_t size, std::size_t alignment = kAlignment) {
    void* block = nullptr;
    Check(tg_pool_allocate(runtime_, Padded(size, alignment), stream.get(), &block));
    return alignment <= kAlignment ? block : Align(block, alignment);
  }
  // Covers the work submitted so far to `stream`, and to the one that it was allocated on.
  void deallocate(cuda::stream_ref stream, void* address, std::size_t /*size*/,
                  std::size_t alignment = kAlignment) noexcept {
    Warn(tg_pool_free(runtime_, BlockOf(address, alignment), stream.get()));
  }

  // For any stream. That work must be complete before the free, which unlike cudaFree() does not
  // wait for the device.
  void* allocate_sync(std::size_t size, std::size_t alignment = kAlignment) {
    void* block = nullptr;
    Check(tg_pool_allocate_sync(runtime_, Padded(size, alignment), &block));
    return alignment <= kAlignment ? block : Align(block, alignment);
  }
  void deallocate_sync(void* address, std::size_t /*size*/,
                       std::size_t alignment = kAlignment) noexcept {
    Warn(tg_pool_free_sync(runtime_, BlockOf(address, alignment)));
  }

  // The same four, as CCCL 3.0 names them.
  void* allocate_async(std::size_t size, std::size_t alignment, cuda::stream_ref stream) {
    return allocate(stream, size, alignment);
  }
  void deallocate_async(void* address, std::size_t size, std::size_t alignment,
                        cuda::stream_ref stream) noexcept {
    deallocate(stream, address, size, alignment);
  }
  void* allocate(std::size_t size, std::size_t alignment = kAlignment) {
    return allocate_sync(size, alignment);
  }
  void deallocate(void* address, std::size_t size, std::size_t alignment = kAlignment) noexcept {
    deallocate_sync(address, size, alignment);
  }

  friend constexpr void get_property(const CcclResource& /*resource*/,
                                     cuda::mr::device_accessible /*property*/) noexcept {}
#if CCCL_VERSION >= 3002000
  using default_queries = cuda::mr::properties_list<cuda::mr::device_accessible>;
#endif

  // NOLINTEND(readability-identifier-naming)

  friend bool operator==(const CcclResource& a, const CcclResource& b) noexcept {
    return a.padded_ == b.padded_;
  }
  friend bool operator!=(const CcclResource& a, const CcclResource& b) noexcept {
    return !(a == b);
  }

 private:
  class OutOfMemory : public std::bad_alloc {
   public:
    explicit OutOfMemory(const char* message) : message_(message) {}
    const char* what() const noexcept override { return message_.what(); }

   private:
    // Unlike a string, it can be copied without throwing.
    std::runtime_error message_;
  };

  // The host cannot read a header in device memory, so the way back to a block is kept here.
  struct PaddedBlocks {
    std::mutex mu;
    std::unordered_map<void*, void*> by_address;
  };

  static void Check(tg_status status) {
    if (status == TG_OK) return;
    if (status == TG_OUT_OF_MEMORY) throw OutOfMemory(tg_last_error());
    throw std::runtime_error(tg_last_error());
  }

  // Frees run in destructors. After a fork, at exit or on a failed device, the memory just stays.
  static void Warn(tg_status status) noexcept {
    if (status != TG_INVALID_ARGUMENT) return;
    std::fprintf(stderr, "tidegate: a CcclResource cannot free: %s\n", tg_last_error());
  }

  static std::size_t Padded(std::size_t size, std::size_t alignment) {
    if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
      throw std::invalid_argument("an alignment must be a power of two");
    }
    if (alignment <= kAlignment || size == 0) return size;
    const std::size_t padding = alignment - kAlignment;
    if (size > SIZE_MAX - padding) throw OutOfMemory("the size and its alignment overflow");
    return size + padding;
  }

  void* Align(void* block, std::size_t alignment) {
    if (block == nullptr) return nullptr;
    const std::size_t gap = -reinterpret_cast<std::uintptr_t>(block) & (alignment - 1);
    void* const address = static_cast<char*>(block) + gap;
    try {
      const std::scoped_lock lock(padded_->mu);
      if (gap != 0) padded_->by_address[address] = block;
    } catch (...) {
      Warn(tg_pool_free_sync(runtime_, block));
      throw;
    }
    return address;
  }

  void* BlockOf(void* address, std::size_t alignment) noexcept {
    if (alignment <= kAlignment) return address;
    const std::scoped_lock lock(padded_->mu);
    const auto entry = padded_->by_address.extract(address);
    return entry ? entry.mapped() : address;
  }

  tg_runtime* runtime_;
  std::shared_ptr<PaddedBlocks> padded_ = std::make_shared<PaddedBlocks>();
};

}  // namespace tidegate

#endif  // TIDEGATE_EMBED_ADAPTERS_CCCL_H_
