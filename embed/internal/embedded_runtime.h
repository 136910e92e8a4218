// A Runtime for callers who know only native stream handles and raw pointers. Thread-safe.

#ifndef TIDEGATE_EMBED_INTERNAL_EMBEDDED_RUNTIME_H_
#define TIDEGATE_EMBED_INTERNAL_EMBEDDED_RUNTIME_H_

#include <array>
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
#include "tidegate/embed/internal/tag.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

class EmbeddedRuntime {
 public:
  EmbeddedRuntime(std::unique_ptr<Runtime> runtime, Import foreign_streams);

  Runtime& runtime() { return *runtime_; }
  SyncManager& sync() { return runtime_->sync(); }
  // Checks a device index from the C interface, where -1 means the runtime's own device.
  absl::StatusOr<int> DeviceOf(int32_t device) const;
  absl::StatusOr<Pool> PoolOf(int32_t device);

  absl::StatusOr<tg_stream> NewStream(int device, std::string_view name);
  absl::Status ImportStream(StreamHandle handle, Import mode);
  // Returns the Stream for a native handle, and imports the stream if it is new.
  absl::StatusOr<Stream> Resolve(tg_stream native);
  // The same for a stream that may be on another device than the handle is known with.
  absl::StatusOr<Stream> Resolve(StreamHandle handle);
  absl::Status Retire(tg_stream native);

  // With no stream, these four are the synchronous forms. The first two are the fast paths of the
  // others, and return null or false if they have done nothing. They are defined in c_memory.cc, so
  // that the C functions there can inline them.
  void* TryAllocate(Bytes size, std::optional<tg_stream> native);
  bool TryFree(const void* address, std::optional<tg_stream> native);
  absl::StatusOr<void*> Allocate(Bytes size, std::optional<tg_stream> native);
  absl::Status Free(const void* address, std::optional<tg_stream> native);
  absl::Status Use(const void* address, tg_stream native);
  bool TryRecordStream(const void* address, int32_t device, tg_stream native);
  absl::Status RecordStream(const void* address, int32_t device, tg_stream native);
  absl::StatusOr<Allocation> AllocationAt(const void* address);
  // The pool of the runtime's own device.
  RawPool& raw_pool() { return raw_pool_; }

  // Does nothing if the device has the tag already.
  absl::Status AddTag(int32_t device, const char* name);
  absl::StatusOr<Tag*> FindTag(int32_t device, const char* name);

  absl::StatusOr<void*> AllocateOnHost(Bytes size, Bytes alignment);
  absl::Status UseOnHost(const void* address, tg_stream native);
  absl::Status FreeOnHost(const void* address, Fence uses);

 private:
  // What is known of a native stream that the caller has used.
  struct StreamRecord {
    Stream stream;
    RawPool* pool = nullptr;
    // True if the stream's owner will retire it before the handle can come to mean another stream.
    bool lazy = false;
    // True for a default or per-thread stream, whose mode does not depend on what the caller asks
    // for.
    bool mode_is_fixed = false;
  };

  struct AllocationRecord {
    Pool* pool;
    Allocation allocation;
  };

  struct CachedStream {
    uint64_t version = 0;
    tg_stream native = nullptr;
    StreamRecord record;
  };
  // The lazy streams that a thread looked up last, the latest first. It saves taking the lock.
  using StreamCache = std::array<CachedStream, 4>;

  // The results of these two are valid until the calling thread's next call.
  // Returns the record if it is the null stream's or at the front of the cache, and otherwise null.
  const StreamRecord* AtHand(tg_stream native) const;
  // Finds any stream's record, and leaves it at hand if the stream is lazy.
  absl::StatusOr<const StreamRecord*> LookUpCached(tg_stream native);
  absl::StatusOr<StreamRecord> ImportAndRecord(StreamHandle handle, Import mode);
  absl::StatusOr<StreamRecord> LookUp(tg_stream native);
  absl::StatusOr<StreamRecord> AddRecord(tg_stream native, StreamRecord record);
  // Returns the first result of `attempt(pool)` that is set, starting with the runtime's own pool.
  template <typename Try>
  auto InAnyPool(Try attempt);
  // Lists the pools of the other devices in use, and of all tags.
  absl::InlinedVector<RawPool*, 8> OtherPools();
  absl::StatusOr<AllocationRecord> Find(const void* address);
  Tag* TagOrNull(int device, std::string_view name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  static constinit thread_local StreamCache cache_;

  const ProcessStamp process_;
  const std::unique_ptr<Runtime> runtime_;
  const Import foreign_streams_;
  RawPool raw_pool_;
  PointerTable arena_table_;

  // Invalidates the thread-local caches. It changes when a stream is retired, and no two runtimes
  // ever have the same value.
  std::atomic<uint64_t> version_;

  // The record of the null stream, if it has been imported and is lazy. It saves most calls a
  // thread-local lookup.
  std::atomic<const StreamRecord*> null_stream_ = nullptr;

  SpinLock lock_;
  // Every record that null_stream_ has pointed at. They are kept because another thread may still
  // be reading one.
  std::forward_list<StreamRecord> null_streams_ ABSL_GUARDED_BY(lock_);
  absl::flat_hash_map<tg_stream, StreamRecord> streams_ ABSL_GUARDED_BY(lock_);
  // The pools of the other devices, by index. Their addresses never change.
  absl::flat_hash_map<int, std::unique_ptr<RawPool>> other_pools_ ABSL_GUARDED_BY(lock_);
  // Tags are never removed, so their addresses never change either.
  std::vector<std::unique_ptr<Tag>> tags_ ABSL_GUARDED_BY(lock_);
  // The streams that use the arena's allocations.
  absl::flat_hash_map<const void*, std::vector<Stream>> host_users_ ABSL_GUARDED_BY(lock_);
  // Whether there are any. It is read without the lock.
  std::atomic<bool> has_host_users_ = false;
};

inline constinit thread_local EmbeddedRuntime::StreamCache EmbeddedRuntime::cache_{};

[[gnu::always_inline]] inline const EmbeddedRuntime::StreamRecord* EmbeddedRuntime::AtHand(
    tg_stream native) const {
  if (native == nullptr) return null_stream_.load(std::memory_order_acquire);
  const CachedStream& front = cache_[0];
  const bool hit =
      front.native == native && front.version == version_.load(std::memory_order_relaxed);
  return hit ? &front.record : nullptr;
}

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

// The same, with one of the runtime's streams as a second argument.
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
