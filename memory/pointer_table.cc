#include "tidegate/memory/pointer_table.h"

#include <bit>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "tidegate/memory/internal/pool/allocator.h"
#include "tidegate/memory/internal/pool/pointer_map.h"

namespace tidegate {
namespace {

using internal::Block;
using internal::LockedHeap;
using internal::PointerMap;
using internal::Shard;
using internal::SpinLockHolder;

// The shard in which this thread last found an address. A thread mostly frees the blocks of its own
// stream, so a search that starts here seldom takes another thread's lock.
constinit thread_local uint8_t last_shard = 0;

// Saves what a later Allocation needs in the block's record.
[[gnu::always_inline]] inline Block* Saved(Block* block, std::byte* data, Bytes size, Point birth) {
  block->data = data;
  block->requested = size;
  block->birth = birth;
  return block;
}

Allocation Restored(const LockedHeap& heap, Block* block) {
  return heap.AllocationOf(block, block->data, block->requested, block->birth);
}

// Frees the block at the link, if the fast path applies.
[[gnu::always_inline]] inline bool FreeAt(Shard& shard, PointerMap& map, Block*& link) {
  shard.AssertHeld();
  // The free reuses the field that chains the block, so that is read first.
  Block* const next = link->next_free;
  if (!LockedHeap::FreeQuickly(shard, link, link->requested)) [[unlikely]]
    return false;
  map.Remove(link, next);
  return true;
}

}  // namespace

PointerTable::PointerTable(const Pool& pool) : PointerTable(pool.allocator_) {}
PointerTable::PointerTable(const PinnedArena& arena) : PointerTable(arena.allocator_) {}
PointerTable::PointerTable(const std::shared_ptr<internal::Allocator>& allocator)
    : heap_(allocator, &allocator->locked_heap()), maps_(Shard::kCount) {}
PointerTable::~PointerTable() = default;

template <typename Use>
[[gnu::always_inline]] inline auto PointerTable::WithBlock(const void* address, Use use) {
  using Result = std::invoke_result_t<Use, Shard&, PointerMap&, Block*&>;
  const LockedHeap& heap = *heap_;
  const uint64_t open = heap.open_shards();
  const bool several = (open & (open - 1)) != 0;
  const int first = several ? last_shard : 0;
  for (uint64_t left = std::rotr(open, first); left != 0; left &= left - 1) {
    const size_t index = (first + std::countr_zero(left)) % Shard::kCount;
    Shard& shard = *heap.ShardAt(index);
    const SpinLockHolder lock(shard);
    Block*& link = maps_[index].LinkTo(address);
    if (link == nullptr) [[unlikely]]
      continue;
    if (several && std::cmp_not_equal(index, first)) last_shard = index;
    return use(shard, maps_[index], link);
  }
  return Result();
}

std::byte* PointerTable::TryAllocate(Bytes size, const Stream* stream) {
  LockedHeap& heap = *heap_;
  const size_t index = LockedHeap::IndexOf(stream);
  Shard* const shard = heap.ShardAt(index);
  if (shard == nullptr || !heap.MayBeQuick()) [[unlikely]]
    return nullptr;
  PointerMap& map = maps_[index];
  SpinLockHolder lock(*shard);
  Point birth;
  Block* const block = heap.AllocateQuickly(*shard, size, stream, birth);
  if (block == nullptr) [[unlikely]]
    return nullptr;
  std::byte* const data = block->address;
  block->label = {};
  map.Add(Saved(block, data, size, birth));
  heap.FinishAllocating(*shard, lock);
  return data;
}

bool PointerTable::TryFreeOn(const void* address, const Stream& stream) {
  const LockedHeap& heap = *heap_;
  const size_t index = LockedHeap::IndexOf(&stream);
  Shard* const shard = heap.ShardAt(index);
  if (shard == nullptr || !heap.MayBeQuick()) [[unlikely]]
    return false;
  PointerMap& map = maps_[index];
  const SpinLockHolder lock(*shard);
  Block*& link = map.LinkTo(address);
  if (link == nullptr || stream != link->lane->stream) [[unlikely]]
    return false;
  return FreeAt(*shard, map, link);
}

[[gnu::flatten]] bool PointerTable::TryFreeAnywhere(const void* address) {
  if (!heap_->MayBeQuick()) [[unlikely]]
    return false;
  return WithBlock(address, [](Shard& shard, PointerMap& map, Block*& link) {
    return FreeAt(shard, map, link);
  });
}

bool PointerTable::TryRecordStream(const void* address, const Stream& stream) {
  // A stream that can be marked at once is usable, and is not capturing.
  if (!heap_->MayBeQuick() || stream.TryMark() == Point()) return false;
  return WithBlock(address, [&](Shard&, PointerMap&, Block* block) {
    LockedHeap::AddUser(*block, stream, Point());
    return true;
  });
}

void PointerTable::Add(const Allocation& allocation) {
  if (allocation.data() == nullptr) return;
  const SpinLockHolder lock(*heap_->ShardOf(allocation));
  maps_[LockedHeap::IndexOf(allocation)].Add(Saved(
      LockedHeap::BlockOf(allocation), allocation.data(), allocation.size(), allocation.birth()));
}

std::optional<Allocation> PointerTable::Find(const void* address) {
  if (!heap_->process().valid()) return std::nullopt;
  return WithBlock(address, [&](Shard&, PointerMap&, Block* block) {
    return std::optional(Restored(*heap_, block));
  });
}

std::optional<Allocation> PointerTable::Remove(const void* address) {
  if (!heap_->process().valid()) return std::nullopt;
  return WithBlock(address, [&](Shard&, PointerMap& map, Block*& link) {
    const std::optional allocation = Restored(*heap_, link);
    map.Remove(link, link->next_free);
    return allocation;
  });
}

}  // namespace tidegate
