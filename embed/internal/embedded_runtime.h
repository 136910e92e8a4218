// A Runtime for callers who know only native stream handles and raw pointers. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_EMBEDDED_RUNTIME_H_
#define TIDEGATE_EMBED_INTERNAL_EMBEDDED_RUNTIME_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/embed/internal/boundary.h"
#include "tidegate/embed/internal/dependents.h"
#include "tidegate/embed/internal/handle_table.h"
#include "tidegate/embed/internal/raw_pool.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

class EmbeddedRuntime {
 public:
  EmbeddedRuntime(std::unique_ptr<Runtime> runtime, Import foreign_streams);

  Runtime& runtime() { return *runtime_; }
  SyncManager& sync() { return runtime_->sync(); }
  // -1 is the runtime's own.
  absl::StatusOr<int> DeviceOf(int32_t device) const;
  absl::StatusOr<Pool> PoolOf(int32_t device);

  absl::StatusOr<tg_stream> NewStream(int device, std::string_view name);
  absl::Status ImportStream(StreamHandle handle, Import mode);
  // Imports it if it is new.
  absl::StatusOr<Stream> Resolve(tg_stream native);
  // The same for a stream that may be on another device than the handle is known with.
  absl::StatusOr<Stream> Resolve(StreamHandle handle);
  absl::Status Retire(tg_stream native);

  // With no stream, for any. These are defined beside their one caller, which inlines them.
  absl::StatusOr<void*> Allocate(Bytes size, std::optional<tg_stream> native);
  absl::Status Use(const void* address, tg_stream native);
  absl::Status Free(const void* address, std::optional<tg_stream> native);
  absl::Status RecordStream(const void* address, const Stream& stream);
  absl::StatusOr<Allocation> AllocationAt(const void* address);
  // That of the runtime's own device.
  RawPool& raw_pool() { return raw_pool_; }

  absl::StatusOr<void*> AllocateOnHost(Bytes size, Bytes alignment);
  absl::Status UseOnHost(const void* address, tg_stream native);
  absl::Status FreeOnHost(const void* address, Fence uses);

 private:
  // A stream that the caller has named.
  struct Known {
    Stream stream;
    RawPool* pool = nullptr;
    // Its owner will say before the handle comes to mean another stream.
    bool lazy = false;
    // It is lazy or eager by its nature, whatever the caller asks for.
    bool mode_is_fixed = false;
  };

  struct Found {
    Pool* pool;
    Allocation allocation;
  };

  // The lazy stream that a thread named last, which it finds again without the lock.
  struct Recent {
    uint64_t version = 0;
    tg_stream native = nullptr;
    Known known;
  };

  // Valid until the calling thread's next call.
  absl::StatusOr<const Known*> IdentifyQuickly(tg_stream native);
  absl::Status IdentifyAsRecent(tg_stream native, Recent& recent);
  absl::StatusOr<Known> ImportKnown(StreamHandle handle, Import mode);
  absl::StatusOr<Known> Identify(tg_stream native);
  absl::StatusOr<Known> Remember(tg_stream native, Known known);
  // The runtime's own comes first.
  absl::InlinedVector<RawPool*, 8> RawPools();
  absl::StatusOr<Found> Find(const void* address);
  absl::Status FreeSlowly(const void* address, std::optional<Stream> stream);

  const ProcessStamp process_;
  const std::unique_ptr<Runtime> runtime_;
  const Import foreign_streams_;
  RawPool raw_pool_;
  PointerTable arena_table_;

  // Changes when a stream is retired, and is never another runtime's.
  std::atomic<uint64_t> version_;

  // The null stream while it is known and lazy, which saves most calls a thread-local lookup.
  std::atomic<const Known*> null_stream_ = nullptr;

  SpinLock lock_;
  // All guarded by lock_.
  // All that null_stream_ has pointed at, since another thread may still be reading it.
  std::forward_list<Known> null_streams_;
  absl::flat_hash_map<tg_stream, Known> streams_;
  // Those of other devices, by device. They are never moved.
  absl::flat_hash_map<int, std::unique_ptr<RawPool>> other_pools_;
  // The streams that use the arena's allocations.
  absl::flat_hash_map<const void*, std::vector<Stream>> host_users_;
};

// What a tg_runtime stands for.
struct RuntimeHandle {
  static constexpr const char* kKind = "runtime";

  // Exported tensors share it, and may outlive the handle.
  std::shared_ptr<EmbeddedRuntime> embedded;
  Dependents dependents;
};

inline constinit HandleTable<tg_runtime, RuntimeHandle, 'R', 1024> runtimes;

// Runs the body of a C function on its runtime.
template <typename Body>
[[gnu::always_inline]] inline auto On(const tg_runtime* handle, Body body) {
  return [=]() -> std::invoke_result_t<Body, EmbeddedRuntime&> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const runtime, runtimes.Find(handle));
    return body(*runtime->embedded);
  };
}

// The same on one of its streams.
template <typename Body>
auto OnStream(const tg_runtime* handle, tg_stream native, Body body) {
  return On(
      handle,
      [=](EmbeddedRuntime& runtime) -> std::invoke_result_t<Body, EmbeddedRuntime&, const Stream&> {
        TG_ASSIGN_OR_RETURN(const Stream stream, runtime.Resolve(native));
        return body(runtime, stream);
      });
}

absl::StatusOr<Fence> FenceOf(const tg_point* points, size_t count);
absl::Status VisitBlocks(const std::vector<BlockInfo>& blocks, tg_block_callback visit, void* user);

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_INTERNAL_EMBEDDED_RUNTIME_H_
