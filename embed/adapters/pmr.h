// A runtime's pinned arena as a std::pmr::memory_resource, for containers that a device copies.
//
// A container frees whenever it grows or dies, and knows nothing of copies that are still queued.
// So the resource is told the streams that copy its memory, and what it frees is reused only after
// the work submitted to them by then. It does not wait. Elements are still yours to protect: do not
// change or destroy what a copy may be reading, unless destroying it writes nothing.
//
// It needs C++17. It costs what the C interface does, and a mark for each stream. Thread-safe.

#ifndef TIDEGATE_EMBED_ADAPTERS_PMR_H_
#define TIDEGATE_EMBED_ADAPTERS_PMR_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <memory_resource>
#include <new>
#include <stdexcept>
#include <utility>
#include <vector>

#include "tidegate/tidegate.h"

namespace tidegate {

// It equals only itself. When memory is short it throws std::bad_alloc, and tg_last_error() says
// who holds it. Any other failure is a std::runtime_error.
class PinnedResource final : public std::pmr::memory_resource {
 public:
  // The runtime must stay open, and the streams unretired, until all of the memory is freed. For a
  // stream that is not listed, or is CUDA's per-thread one, call tg_arena_use() with the address.
  PinnedResource(tg_runtime* runtime, std::vector<tg_stream> streams)
      : runtime_(runtime), streams_(std::move(streams)) {}
  PinnedResource(const PinnedResource&) = delete;
  PinnedResource& operator=(const PinnedResource&) = delete;

 private:
  void* do_allocate(std::size_t size, std::size_t alignment) override {
    void* address = nullptr;
    // A memory resource never returns null.
    const tg_status status =
        tg_arena_allocate(runtime_, std::max<std::size_t>(size, 1), alignment, &address);
    if (status == TG_OK) return address;
    if (status == TG_OUT_OF_MEMORY) throw std::bad_alloc();
    throw std::runtime_error(tg_last_error());
  }

  // Frees run in destructors. After a fork, at exit or on a failed stream, the memory just stays.
  void do_deallocate(void* address, std::size_t /*size*/, std::size_t /*alignment*/) override {
    if (Free(address) != TG_INVALID_ARGUMENT) return;
    std::fprintf(stderr, "tidegate: a PinnedResource cannot free: %s\n", tg_last_error());
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  tg_status Free(void* address) const noexcept {
    // Points are the cheaper way to name a stream, and this many need no heap memory.
    std::array<tg_point, 4> points{};
    std::size_t count = 0;
    for (tg_stream stream : streams_) {
      const tg_status status = count < points.size() ? tg_mark(runtime_, stream, &points[count++])
                                                     : tg_arena_use(runtime_, address, stream);
      if (status != TG_OK) return status;
    }
    return tg_arena_free(runtime_, address, points.data(), count);
  }

  tg_runtime* const runtime_;
  const std::vector<tg_stream> streams_;
};

}  // namespace tidegate

#endif  // TIDEGATE_EMBED_ADAPTERS_PMR_H_
