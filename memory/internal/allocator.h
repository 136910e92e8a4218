// The allocator behind both Pool and PinnedArena.
//
// The two differ only in their Backing, and in that the arena allocates for the host, on which
// nothing but complete work is ordered. An unset Stream stands for the host here.
//
// Thread-safe. The fast paths take only `lock_`. Whatever calls the driver holds `layout_mu_`
// instead, and takes `lock_` for the bookkeeping in between.

#ifndef TIDEGATE_MEMORY_INTERNAL_ALLOCATOR_H_
#define TIDEGATE_MEMORY_INTERNAL_ALLOCATOR_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/memory/allocation.h"
#include "tidegate/memory/budget.h"
#include "tidegate/memory/internal/backing.h"
#include "tidegate/memory/internal/budget_state.h"
#include "tidegate/memory/internal/heap.h"
#include "tidegate/memory/internal/placement_search.h"
#include "tidegate/memory/internal/tally.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class Allocator final : public BudgetClient {
 public:
  // Leaves room to round any request up.
  static constexpr Bytes kLargestRequest = FreeIndex::kSizeLimit / 4;

  static std::shared_ptr<Allocator> Create(std::shared_ptr<SyncManager> sync, Budget budget,
                                           std::unique_ptr<Backing> backing);

  Allocator(std::shared_ptr<SyncManager> sync, Budget budget, std::unique_ptr<Backing> backing);
  // It does not block: the memory goes back when the work on it is complete.
  ~Allocator() override;

  absl::StatusOr<Allocation> Allocate(Bytes size, const Stream& stream,
                                      const AllocateOptions& options);
  absl::StatusOr<Allocation> AllocateForHost(Bytes size, Bytes alignment,
                                             const AllocateOptions& options);
  // For a private lane. `stream` is what the checker and the tracer are told.
  absl::StatusOr<Allocation> AllocatePrivately(Bytes size, const LaneId& lane, StreamHandle stream,
                                               const AllocateOptions& options);
  // Takes again what was freed into the lane of the PrivatePool whose point is `owner`.
  absl::StatusOr<Allocation> AllocateAt(std::byte* address, Bytes size, Point owner,
                                        StreamHandle stream, const AllocateOptions& options);
  // Adds one free segment for the host.
  absl::Status ReserveForHost(Bytes size);

  absl::Status Use(const Allocation& allocation, const Stream& stream);
  absl::Status RecordStream(const Allocation& allocation, const Stream& stream);
  absl::Status Free(const Allocation& allocation, std::source_location where);
  // All work so far on the streams that it is known to be used on.
  absl::StatusOr<Fence> UsesOf(const Allocation& allocation);
  // Covers `uses`, and all work so far on the streams that the block is known to be used on.
  absl::Status FreeWithUsers(const Allocation& allocation, Fence uses, std::source_location where);
  absl::Status Free(const Allocation& allocation, const Fence& uses, std::source_location where);

  absl::StatusOr<Bytes> Trim();
  absl::StatusOr<Bytes> Shrink(Bytes wanted) override;
  Bytes Releasable() override;
  void AddUsage(Usage& usage) override;

  MemoryStats stats();
  void ResetPeaks();
  std::vector<BlockInfo> Blocks();
  absl::StatusOr<std::span<std::byte>> Range();
  absl::Status CheckInvariants();

  const std::shared_ptr<SyncManager>& sync() const { return sync_; }
  const Budget& budget() const { return budget_; }
  const Backing& backing() const { return *backing_; }
  const ProcessStamp& process() const { return process_; }

  // --- The fast paths, which a PointerTable joins with its own bookkeeping under one lock

  bool MayBeQuick() const { return !annotating_ && process_.valid(); }
  SpinLock& lock() { return lock_; }
  // These two REQUIRE MayBeQuick() and lock(), and do nothing if they return false. A null stream
  // is the host.
  bool AllocateQuickly(Bytes size, const Stream* stream, std::string_view label,
                       Allocation& allocation);
  bool FreeQuickly(Block* block, Bytes requested);
  // Keeps an allocation in its block's record, and makes it again from that. REQUIRES: lock().
  static Block* Remember(const Allocation& allocation) {
    allocation.block_->requested = allocation.size_;
    allocation.block_->birth = allocation.birth_;
    return allocation.block_;
  }
  std::optional<Allocation> Recall(Block* block, const void* data) const;

 private:
  // One trip through the slow path.
  struct Request {
    // Rounded to the alignment.
    Bytes size;
    const AllocateOptions& options;
    LaneId lane;
    // Has its size set, and gets the rest.
    Allocation& allocation;
    // The most that can be mapped: the device's memory, or less once it has refused.
    Bytes ceiling;
    // It must get a segment of its own.
    bool new_segment = false;
  };

  // --- allocator.cc

  Bytes Aligned(Bytes size) const { return Bytes((size.count() + mask_) & ~mask_); }
  // These REQUIRE lock_. The birth that HandOut() sets covers the block's `own` point alone.
  [[gnu::always_inline]] void HandOut(Block* free, Bytes size, std::string_view label,
                                      Allocation& allocation) {
    allocation.birth_ = free->own;
    Block* block = heap_.Take(free, size);
    block->label = label;
    tally_.Add(allocation.size_, size, heap_.aside());
    allocation.data_ = block->address;
    allocation.owner_ = this;
    allocation.block_ = block;
    allocation.serial_ = block->serial;
  }
  bool IsLive(const Allocation& allocation) const {
    return allocation.owner_ == this && allocation.block_->state == Block::State::kLive &&
           allocation.block_->serial == allocation.serial_;
  }
  // Null unless the stream's index can serve the request with no poll and without overtaking.
  Block* FindReady(Bytes size, const Lane* lane) const;

  // For whatever is more than one step under lock_.
  absl::StatusOr<Allocation> AllocateSlowly(Bytes size, const Stream& stream,
                                            const AllocateOptions& options);
  absl::Status Place(Bytes size, const LaneId& lane, const AllocateOptions& options,
                     Allocation& allocation);
  // HandOut() with a birth that covers the block's whole fence. REQUIRES: lock_.
  void HandOutTo(const LaneId& lane, Block* free, Bytes size, std::string_view label,
                 Allocation& allocation);
  void Annotate(Annotation::What what, const Allocation& allocation,
                std::optional<StreamHandle> stream, std::string_view label,
                std::source_location where) const;
  void Notify(Notice notice) const;

  // --- allocator_layout.cc

  absl::Status Serve(Request& request);
  // These REQUIRE layout_mu_.
  absl::StatusOr<std::optional<Shortfall>> Attempt(Request& request);
  // Each returns whether the request was met. `best` gets the place that came closest.
  absl::StatusOr<bool> TryIndex(Request& request);
  absl::StatusOr<bool> TryPlace(Request& request, bool cheaply, std::optional<Placement>& best);
  // Whether so much is free that lanes, whose blocks do not merge, may be what splits it up.
  // Looking visits the other lanes' free blocks, so after doing so in vain the pool first grows by
  // a sixteenth. REQUIRES: lock_ too.
  bool IsScattered(Bytes size) const;
  absl::StatusOr<bool> TrySegment(Request& request);
  // Maps the claim's holes and orders its fence on the stream. False if there is no room after all.
  absl::StatusOr<bool> Prepare(Claim& claim, Request& request, Bytes to_map);
  // Null if the system has no room.
  absl::StatusOr<std::byte*> Obtain(Request& request, std::byte* address, Bytes size);
  absl::StatusOr<Bytes> Release(Bytes wanted, const Extent& keep);
  absl::Status Poll(const Fence& fence);
  absl::Status PollEverything();
  // It leaves out the index of `except`.
  Fence FreedFence(const Lane* except = nullptr);
  // Whether no freed block waits for work that can still complete.
  bool IsIdle();
  Shortfall Measure(const Request& request, Bytes to_map);
  Bytes Headroom(const Request& request) const;

  // REQUIRES: layout_mu_.
  absl::Status ReserveOnce();
  // These REQUIRE either lock.
  bool in_segments() const { return !range_ || range_->empty(); }
  LaneId LaneFor(Bytes size, LaneId lane) const {
    lane.small = !lane.is_private() && size <= small_size_;
    return lane;
  }
  PlacementSearch survey() const {
    return {heap_, *sync_, backing_->traits().granule, in_segments()};
  }

  const std::shared_ptr<SyncManager> sync_;
  const Budget budget_;
  BudgetState& ledger_;
  std::unique_ptr<Backing> backing_;
  const uint64_t mask_;
  const int device_;
  const bool annotating_;
  // Asked before any lock.
  const ProcessStamp process_;

  SpinLock lock_;
  // All guarded by lock_.
  Tally tally_;  // What is reserved changes under layout_mu_ too.
  // The largest block of a small lane, or 0. It is set with range_.
  Bytes small_size_;
  Heap heap_;
  // How much was reserved when a search of the other lanes last found nothing.
  Bytes looked_in_vain_at_;

  std::mutex layout_mu_;
  // Unset until the first request. Written under both locks.
  std::optional<std::span<std::byte>> range_;
};

// The fast paths are here so that Pool's methods are the only call.

[[gnu::always_inline]] inline Block* Allocator::FindReady(Bytes size, const Lane* lane) const {
  if (lane == nullptr || ledger_.has_waiters() || heap_.pacer().due()) [[unlikely]]
    return nullptr;
  return heap_.Find(*lane, size);
}

[[gnu::always_inline]] inline bool Allocator::AllocateQuickly(Bytes size, const Stream* stream,
                                                              std::string_view label,
                                                              Allocation& allocation) {
  if (size == Bytes() || size > kLargestRequest) [[unlikely]]
    return false;
  // Only a stream of this service and device has a lane, and only a usable one marks freely.
  const bool small = size <= small_size_;
  Block* const free =
      FindReady(Aligned(size), stream != nullptr ? heap_.FindLane(*stream, small)
                                                 : heap_.FindLane({.small = small}));
  if (free == nullptr) [[unlikely]]
    return false;
  Point open;
  if (stream != nullptr) {
    if (stream->slot_ref_.state != nullptr) open = stream->slot_ref_.MarkIfFree();
    if (open == Point()) [[unlikely]]
      return false;
  }
  const bool others_used_it = free->shared && !sync_->IsComplete(free->others);
  allocation.size_ = size;
  HandOut(free, Aligned(size), label, allocation);
  if (others_used_it) allocation.birth_ = open;
  return true;
}

[[gnu::always_inline]] inline bool Allocator::FreeQuickly(Block* block, Bytes requested) {
  if (block->shared || block->lane->is_private()) [[unlikely]]
    return false;
  // The host's lane has no stream, and no work to wait for.
  const SlotRef& home = block->lane->stream.slot_ref_;
  const Point own = home.state != nullptr ? home.MarkIfFree() : Point();
  if (own == Point() && home.state != nullptr) [[unlikely]]
    return false;
  tally_.Remove(requested, block->size);
  heap_.ReleaseUnshared(block, own);
  return true;
}

[[gnu::always_inline]] inline absl::StatusOr<Allocation> Allocator::Allocate(
    Bytes size, const Stream& stream, const AllocateOptions& options) {
  if (MayBeQuick()) [[likely]] {
    const std::scoped_lock lock(lock_);
    Allocation allocation;
    if (AllocateQuickly(size, &stream, options.label, allocation)) [[likely]]
      return allocation;
  }
  return AllocateSlowly(size, stream, options);
}

[[gnu::always_inline]] inline absl::Status Allocator::Free(const Allocation& allocation,
                                                           std::source_location where) {
  if (MayBeQuick()) [[likely]] {
    const std::scoped_lock lock(lock_);
    if (IsLive(allocation) && FreeQuickly(allocation.block_, allocation.size_)) [[likely]]
      return absl::OkStatus();
  }
  return FreeWithUsers(allocation, {}, where);
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_ALLOCATOR_H_
