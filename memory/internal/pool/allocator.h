// The allocator behind both Pool and PinnedArena. It checks each request, tells the race checker
// and the tracer of it, and passes it to one of two parts:
//
//   LockedHeap  the fast path: blocks that are already free, under their stream's spin lock
//   Placer      the slow path: polling, growing and merging, under the mutex of the Mapper, which
//               gets memory from the system and gives it back
//
// A pool and an arena differ only in their Backing, and in that the arena allocates for the host,
// which can reuse memory only after its work is complete. An unset Stream stands for the host here.
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_ALLOCATOR_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_ALLOCATOR_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/budget.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/locked_heap.h"
#include "tidegate/memory/internal/pool/mapper.h"
#include "tidegate/memory/internal/pool/placer.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Allocator {
 public:
  // Makes an allocator and registers it with its budget.
  static std::shared_ptr<Allocator> Create(std::shared_ptr<SyncManager> sync, Budget budget,
                                           std::unique_ptr<Backing> backing);

  Allocator(std::shared_ptr<SyncManager> sync, Budget budget, std::unique_ptr<Backing> backing);

  absl::StatusOr<Allocation> Allocate(Bytes size, const Stream& stream,
                                      const AllocateOptions& options);
  absl::StatusOr<Allocation> AllocateForHost(Bytes size, Bytes alignment,
                                             const AllocateOptions& options);
  // Allocates in the lane of a graph or a PrivatePool. `stream` is only for the checker and the
  // tracer.
  absl::StatusOr<Allocation> AllocatePrivately(Bytes size, const LaneId& lane, StreamHandle stream,
                                               const AllocateOptions& options);
  // Allocates again memory that was freed into the lane of the PrivatePool whose point is `owner`.
  absl::StatusOr<Allocation> AllocateAt(std::byte* address, Bytes size, Point owner,
                                        StreamHandle stream, const AllocateOptions& options);
  // Adds one free segment for the host.
  absl::Status ReserveForHost(Bytes size);

  // These are as in Pool.
  absl::Status Use(const Allocation& allocation, const Stream& stream);
  absl::Status RecordStream(const Allocation& allocation, const Stream& stream);
  absl::StatusOr<Fence> UsesOf(const Allocation& allocation);
  absl::Status Free(const Allocation& allocation, std::source_location where);
  absl::Status Free(const Allocation& allocation, const Fence& uses, std::source_location where);
  // Frees after both `uses` and UsesOf(allocation).
  absl::Status FreeWithUsers(const Allocation& allocation, Fence uses, std::source_location where);

  LockedHeap& locked_heap() { return locked_; }
  Mapper& mapper() { return mapper_; }

  const std::shared_ptr<SyncManager>& sync() const { return sync_; }
  const Budget& budget() const { return budget_; }
  const Backing& backing() const { return mapper_.backing(); }
  const ProcessStamp& process() const { return locked_.process(); }

 private:
  // Takes the fast path if it can, and otherwise returns `otherwise()`. A null stream is the host.
  template <typename Otherwise>
  absl::StatusOr<Allocation> QuicklyOr(Bytes size, const Stream* stream,
                                       const AllocateOptions& options, Otherwise otherwise);
  absl::StatusOr<Allocation> AllocateForHostSlowly(Bytes size, Bytes alignment,
                                                   const AllocateOptions& options);
  absl::StatusOr<Allocation> AllocateSlowly(Bytes size, const Stream& stream,
                                            const AllocateOptions& options);
  // These tell the race checker and the tracer.
  void Annotate(Annotation::What what, const Allocation& allocation,
                std::optional<StreamHandle> stream, std::string_view label,
                std::source_location where) const;
  void Notify(Notice notice) const;

  const std::shared_ptr<SyncManager> sync_;
  const Budget budget_;
  const int device_;
  LockedHeap locked_;
  Mapper mapper_;
  Placer placer_;
};

// The fast paths are defined here so that Pool's methods inline them.

template <typename Otherwise>
[[gnu::always_inline]] inline absl::StatusOr<Allocation> Allocator::QuicklyOr(
    Bytes size, const Stream* stream, const AllocateOptions& options, Otherwise otherwise) {
  Shard* const shard = locked_.ShardAt(LockedHeap::IndexOf(stream));
  if (shard != nullptr && locked_.MayBeQuick()) [[likely]] {
    SpinLockHolder lock(*shard);
    Point birth;
    if (Block* const block = locked_.AllocateQuickly(*shard, size, stream, birth)) [[likely]] {
      block->label = options.label;
      locked_.FinishAllocating(*shard, lock);
      // Nobody else changes a live block's address or serial number.
      return locked_.AllocationOf(block, block->address, size, birth);
    }
  }
  return otherwise();
}

[[gnu::always_inline]] inline absl::StatusOr<Allocation> Allocator::Allocate(
    Bytes size, const Stream& stream, const AllocateOptions& options) {
  return QuicklyOr(size, &stream, options, [&] { return AllocateSlowly(size, stream, options); });
}

[[gnu::always_inline]] inline absl::Status Allocator::Free(const Allocation& allocation,
                                                           std::source_location where) {
  Shard* const shard = locked_.ShardOf(allocation);
  if (shard != nullptr && locked_.MayBeQuick()) [[likely]] {
    const SpinLockHolder lock(*shard);
    if (LockedHeap::IsLive(allocation) &&
        LockedHeap::FreeQuickly(*shard, allocation.block_, allocation.size_)) [[likely]]
      return absl::OkStatus();
  }
  return FreeWithUsers(allocation, {}, where);
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_ALLOCATOR_H_
