#include "tidegate/memory/pointer_table.h"

#include "tidegate/memory/internal/pool/allocator.h"

namespace tidegate {

using internal::Block;
using internal::LockedHeap;
using internal::SpinLockHolder;

PointerTable::PointerTable(const Pool& pool)
    : heap_(pool.allocator_, &pool.allocator_->locked_heap()) {}

PointerTable::PointerTable(const PinnedArena& arena)
    : heap_(arena.allocator_, &arena.allocator_->locked_heap()) {}

// The two fast paths keep the heap in a local, so that its address is not loaded again after the
// lock is taken. AssertHeld() tells the analysis that the local is `*heap_`.

std::byte* PointerTable::TryAllocate(Bytes size, const Stream* stream) {
  LockedHeap& heap = *heap_;
  if (!heap.MayBeQuick()) [[unlikely]]
    return nullptr;
  const SpinLockHolder lock(heap);
  heap_->AssertHeld();
  Allocation allocation;
  if (!heap.AllocateQuickly(size, stream, {}, allocation)) [[unlikely]]
    return nullptr;
  blocks_.Add(allocation.data(), heap.Save(allocation));
  return allocation.data();
}

bool PointerTable::TryFree(const void* address, const Stream* stream) {
  LockedHeap& heap = *heap_;
  if (!heap.MayBeQuick()) [[unlikely]]
    return false;
  const SpinLockHolder lock(heap);
  heap_->AssertHeld();
  const size_t slot = blocks_.SlotOf(address);
  Block* const block = blocks_.At(slot);
  if (block == nullptr || (stream != nullptr && *stream != block->lane->stream) ||
      !heap.FreeQuickly(block, block->requested)) [[unlikely]]
    return false;
  blocks_.Remove(slot);
  return true;
}

void PointerTable::Add(const Allocation& allocation) {
  if (allocation.data() == nullptr) return;
  const SpinLockHolder lock(*heap_);
  blocks_.Add(allocation.data(), heap_->Save(allocation));
}

std::optional<Allocation> PointerTable::Find(const void* address) {
  if (!heap_->process().valid()) return std::nullopt;
  const SpinLockHolder lock(*heap_);
  return heap_->Restore(blocks_.At(blocks_.SlotOf(address)), address);
}

std::optional<Allocation> PointerTable::Remove(const void* address) {
  if (!heap_->process().valid()) return std::nullopt;
  const SpinLockHolder lock(*heap_);
  const size_t slot = blocks_.SlotOf(address);
  const std::optional<Allocation> allocation = heap_->Restore(blocks_.At(slot), address);
  if (allocation) blocks_.Remove(slot);
  return allocation;
}

}  // namespace tidegate
