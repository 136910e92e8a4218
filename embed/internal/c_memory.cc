// The C interface's pool and arena.

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/embed/internal/memory_reports.h"

namespace tidegate::internal {
namespace {

absl::Status NotAllocated(const void* address, bool in_arena) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "%p was already freed, or is not the start of an allocation from this runtime's %s", address,
      in_arena ? "arena" : "pool"));
}

}  // namespace

[[gnu::always_inline]] inline void* EmbeddedRuntime::TryAllocate(Bytes size,
                                                                 std::optional<tg_stream> native) {
  if (!native) return raw_pool_.table().TryAllocate(size, nullptr);
  const StreamRecord* const on = AtHand(*native);
  return on != nullptr ? on->pool->table().TryAllocate(size, &on->stream) : nullptr;
}

[[gnu::always_inline]] inline bool EmbeddedRuntime::TryFree(const void* address,
                                                            std::optional<tg_stream> native) {
  if (!native) return raw_pool_.table().TryFree(address, nullptr);
  const StreamRecord* const on = AtHand(*native);
  return on != nullptr && on->pool->table().TryFree(address, &on->stream);
}

[[gnu::always_inline]] inline bool EmbeddedRuntime::TryRecordStream(const void* address,
                                                                    int32_t device,
                                                                    tg_stream native) {
  const StreamRecord* const user = AtHand(native);
  return user != nullptr && (device == -1 || device == runtime_->device()) &&
         raw_pool_.table().TryRecordStream(address, user->stream);
}

absl::StatusOr<void*> EmbeddedRuntime::Allocate(Bytes size, std::optional<tg_stream> native) {
  if (!native) return raw_pool_.Allocate(size, std::nullopt);
  TG_ASSIGN_OR_RETURN(const StreamRecord* const on, LookUpCached(*native));
  if (void* const address = TryAllocate(size, native)) return address;
  // The stream is passed as a copy, because an evictor that calls back in could overwrite the
  // thread's cache during this call.
  return on->pool->Allocate(size, on->stream);
}

template <typename Try>
auto EmbeddedRuntime::InAnyPool(Try attempt) {
  // Listing the other pools takes the runtime's lock.
  auto result = attempt(raw_pool_);
  if (result) return result;
  for (RawPool* pool : OtherPools()) {
    result = attempt(*pool);
    if (result) break;
  }
  return result;
}

absl::Status EmbeddedRuntime::Free(const void* address, std::optional<tg_stream> native) {
  if (address == nullptr) return absl::OkStatus();
  TG_RETURN_IF_ERROR(process_.Check());
  std::optional<Stream> stream;
  if (native) {
    TG_ASSIGN_OR_RETURN(stream, Resolve(*native));
    if (TryFree(address, native)) return absl::OkStatus();
  }
  std::optional<absl::Status> freed =
      InAnyPool([&](RawPool& pool) { return pool.Free(address, stream); });
  return freed ? *std::move(freed) : NotAllocated(address, false);
}

absl::StatusOr<EmbeddedRuntime::AllocationRecord> EmbeddedRuntime::Find(const void* address) {
  TG_RETURN_IF_ERROR(process_.Check());
  const auto found = InAnyPool([&](RawPool& pool) -> std::optional<AllocationRecord> {
    const std::optional<Allocation> allocation = pool.table().Find(address);
    if (!allocation) return std::nullopt;
    return AllocationRecord{&pool.pool(), *allocation};
  });
  if (!found) return NotAllocated(address, false);
  return *found;
}

absl::Status EmbeddedRuntime::Use(const void* address, tg_stream native) {
  if (address == nullptr) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const AllocationRecord found, Find(address));
  TG_ASSIGN_OR_RETURN(const Stream stream, Resolve(native));
  return found.pool->Use(found.allocation, stream);
}

absl::Status EmbeddedRuntime::RecordStream(const void* address, int32_t device, tg_stream native) {
  TG_ASSIGN_OR_RETURN(const int index, DeviceOf(device));
  TG_ASSIGN_OR_RETURN(const Stream user, Resolve({native, index}));
  if (address == nullptr || TryRecordStream(address, device, native)) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const AllocationRecord found, Find(address));
  return found.pool->RecordStream(found.allocation, user);
}

absl::StatusOr<Allocation> EmbeddedRuntime::AllocationAt(const void* address) {
  TG_ASSIGN_OR_RETURN(const AllocationRecord found, Find(address));
  return found.allocation;
}

absl::StatusOr<void*> EmbeddedRuntime::AllocateOnHost(Bytes size, Bytes alignment) {
  if (std::has_single_bit(alignment.count()) && alignment <= PinnedArena::kAlignment) {
    if (void* const address = arena_table_.TryAllocate(size, nullptr)) return address;
  }
  TG_ASSIGN_OR_RETURN(const Allocation allocation, runtime_->arena().Allocate(size, alignment));
  arena_table_.Add(allocation);
  return allocation.data();
}

absl::Status EmbeddedRuntime::UseOnHost(const void* address, tg_stream native) {
  if (address == nullptr) return absl::OkStatus();
  TG_RETURN_IF_ERROR(process_.Check());
  if (!arena_table_.Find(address)) return NotAllocated(address, true);
  TG_ASSIGN_OR_RETURN(const Stream stream, Resolve(native));
  const SpinLockHolder lock(lock_);
  std::vector<Stream>& users = host_users_[address];
  // An earlier stream in the same slot has finished all its work, so it can be dropped.
  std::erase_if(users, [&](const Stream& user) { return user.id() == stream.id(); });
  users.push_back(stream);
  has_host_users_ = true;
  return absl::OkStatus();
}

absl::Status EmbeddedRuntime::FreeOnHost(const void* address, Fence uses) {
  if (address == nullptr) return absl::OkStatus();
  const bool may_have_users = has_host_users_.load(std::memory_order_relaxed);
  if (uses.empty() && !may_have_users && arena_table_.TryFree(address, nullptr))
    return absl::OkStatus();
  TG_RETURN_IF_ERROR(process_.Check());
  for (const Point point : uses) {
    if (sync().StateOf(point) == PointState::kNeverIssued) return sync().Query(point).status();
  }
  const std::optional<Allocation> allocation = arena_table_.Remove(address);
  if (!allocation) return NotAllocated(address, true);
  std::vector<Stream> users;
  if (may_have_users) {
    const SpinLockHolder lock(lock_);
    if (auto node = host_users_.extract(address)) users = std::move(node.mapped());
    has_host_users_ = !host_users_.empty();
  }
  for (const Stream& user : users) uses.Add(sync().Mark(user));
  return runtime_->arena().Free(*allocation, uses);
}

}  // namespace tidegate::internal

using tidegate::Bytes;
using tidegate::Pool;
using tidegate::internal::EmbeddedRuntime;
using tidegate::internal::Guard;
using tidegate::internal::On;
using tidegate::internal::WriteStats;
using tidegate::internal::WriteTrimmed;

namespace {

template <typename Body>
tg_status OnPool(tg_runtime* handle, int32_t device, Body body) {
  return Guard(On(handle, [&](EmbeddedRuntime& runtime) -> absl::Status {
    TG_ASSIGN_OR_RETURN(Pool pool, runtime.PoolOf(device));
    return body(pool);
  }));
}

// Runs `quick`, and then `general` unless that returned true. The first deals in no statuses, whose
// handling would take a fifth of an allocation's time.
template <typename Quick, typename General>
[[gnu::always_inline]] inline tg_status QuicklyOr(tg_runtime* handle, Quick quick,
                                                  General general) noexcept {
  try {
    const auto* const runtime = tidegate::internal::runtimes.FindOrNull(handle);
    if (runtime != nullptr && quick(*runtime->embedded)) [[likely]]
      return TG_OK;
  } catch (...) {
    return tidegate::internal::ReportException();
  }
  return general();
}

[[gnu::noinline]] tg_status AllocateSlowly(tg_runtime* runtime, Bytes size,
                                           std::optional<tg_stream> stream, void** address) {
  return Guard(address, On(runtime, [=](EmbeddedRuntime& r) { return r.Allocate(size, stream); }));
}

[[gnu::noinline]] tg_status FreeSlowly(tg_runtime* runtime, void* address,
                                       std::optional<tg_stream> stream) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) { return r.Free(address, stream); }));
}

[[gnu::always_inline]] inline tg_status Allocate(tg_runtime* runtime, Bytes size,
                                                 std::optional<tg_stream> stream, void** address) {
  return QuicklyOr(
      runtime,
      [=](EmbeddedRuntime& r) {
        if (address == nullptr) return false;
        *address = r.TryAllocate(size, stream);
        return *address != nullptr;
      },
      [=] { return AllocateSlowly(runtime, size, stream, address); });
}

[[gnu::always_inline]] inline tg_status Free(tg_runtime* runtime, void* address,
                                             std::optional<tg_stream> stream) {
  return QuicklyOr(
      runtime, [=](EmbeddedRuntime& r) { return r.TryFree(address, stream); },
      [=] { return FreeSlowly(runtime, address, stream); });
}

}  // namespace

tg_status tg_pool_allocate(tg_runtime* runtime, uint64_t size, tg_stream stream, void** address) {
  return Allocate(runtime, Bytes(size), stream, address);
}

tg_status tg_pool_use(tg_runtime* runtime, void* address, tg_stream stream) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) { return r.Use(address, stream); }));
}

tg_status tg_pool_record_stream(tg_runtime* runtime, void* address, int32_t device,
                                tg_stream stream) {
  return QuicklyOr(
      runtime, [=](EmbeddedRuntime& r) { return r.TryRecordStream(address, device, stream); },
      [=] {
        return Guard(On(
            runtime, [=](EmbeddedRuntime& r) { return r.RecordStream(address, device, stream); }));
      });
}

tg_status tg_pool_free(tg_runtime* runtime, void* address, tg_stream stream) {
  return Free(runtime, address, stream);
}

tg_status tg_pool_allocate_sync(tg_runtime* runtime, uint64_t size, void** address) {
  return Allocate(runtime, Bytes(size), std::nullopt, address);
}

tg_status tg_pool_free_sync(tg_runtime* runtime, void* address) {
  return Free(runtime, address, std::nullopt);
}

tg_status tg_pool_set_budget(tg_runtime* runtime, int32_t device, uint64_t budget) {
  return OnPool(runtime, device, [=](Pool& pool) {
    return pool.budget().SetLimit(tidegate::internal::LimitOf(budget));
  });
}

tg_status tg_pool_set_small_limit(tg_runtime* runtime, int32_t device, uint64_t largest) {
  return OnPool(runtime, device,
                [=](Pool& pool) { return pool.SetSmallBlockLimit(Bytes(largest)); });
}

tg_status tg_pool_trim(tg_runtime* runtime, int32_t device, uint64_t* released) {
  return OnPool(runtime, device, [=](Pool& pool) { return WriteTrimmed(pool.Trim(), released); });
}

tg_status tg_pool_stats(tg_runtime* runtime, int32_t device, tg_memory_stats* stats) {
  return OnPool(runtime, device,
                [=](Pool& pool) { return WriteStats(pool.stats(), pool.budget().limit(), stats); });
}

tg_status tg_pool_budget_usage(tg_runtime* runtime, int32_t device, uint64_t* used,
                               uint64_t* releasable) {
  return OnPool(runtime, device, [=](Pool& pool) {
    if (used != nullptr) *used = pool.budget().used().count();
    if (releasable != nullptr) *releasable = pool.budget().releasable().count();
    return absl::OkStatus();
  });
}

tg_status tg_pool_expect_undeclared_uses(tg_runtime* runtime, int32_t device) {
  return OnPool(runtime, device, [](Pool& pool) {
    pool.ExpectUndeclaredUses();
    return absl::OkStatus();
  });
}

tg_status tg_pool_reset_peaks(tg_runtime* runtime, int32_t device) {
  return OnPool(runtime, device, [](Pool& pool) {
    pool.ResetPeaks();
    return absl::OkStatus();
  });
}

tg_status tg_pool_enable_peer_access(tg_runtime* runtime, int32_t device, int32_t peer) {
  return OnPool(runtime, device, [=](Pool& pool) {
    return pool.sync().backend().EnablePeerAccess(peer, pool.device());
  });
}

tg_status tg_pool_range(tg_runtime* runtime, int32_t device, void** start, uint64_t* size) {
  return OnPool(runtime, device, [=](Pool& pool) {
    TG_RETURN_IF_ERROR(tidegate::internal::NotNull(start, "the pointer for the start"));
    TG_RETURN_IF_ERROR(tidegate::internal::NotNull(size, "the pointer for the size"));
    TG_ASSIGN_OR_RETURN(const std::span<std::byte> range, pool.Range());
    *start = range.data();
    *size = range.size();
    return absl::OkStatus();
  });
}

tg_status tg_pool_find(tg_runtime* runtime, const void* address, tg_allocation_info* info) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const tidegate::Allocation found, r.AllocationAt(address));
    return tidegate::internal::WriteStruct(
        tg_allocation_info{0, found.size().count(), found.number()}, info, "tg_allocation_info");
  }));
}

tg_status tg_pool_blocks(tg_runtime* runtime, int32_t device, tg_block_callback visit, void* user) {
  return OnPool(runtime, device, [=](Pool& pool) {
    return tidegate::internal::VisitBlocks(pool.Blocks(), visit, user);
  });
}

tg_status tg_arena_allocate(tg_runtime* runtime, uint64_t size, uint64_t alignment,
                            void** address) {
  const Bytes aligned = alignment == 0 ? tidegate::PinnedArena::kAlignment : Bytes(alignment);
  return Guard(address, On(runtime, [=](EmbeddedRuntime& r) {
                 return r.AllocateOnHost(Bytes(size), aligned);
               }));
}

tg_status tg_arena_use(tg_runtime* runtime, void* address, tg_stream stream) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) { return r.UseOnHost(address, stream); }));
}

tg_status tg_arena_free(tg_runtime* runtime, void* address, const tg_point* points, size_t count) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_ASSIGN_OR_RETURN(tidegate::Fence uses, tidegate::internal::FenceOf(points, count));
    return r.FreeOnHost(address, std::move(uses));
  }));
}

tg_status tg_arena_trim(tg_runtime* runtime, uint64_t* released) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) {
    return WriteTrimmed(r.runtime().arena().Trim(), released);
  }));
}

tg_status tg_arena_stats(tg_runtime* runtime, tg_memory_stats* stats) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) {
    const tidegate::PinnedArena& arena = r.runtime().arena();
    return WriteStats(arena.stats(), arena.budget().limit(), stats);
  }));
}
