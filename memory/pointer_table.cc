#include "tidegate/memory/pointer_table.h"

#include <mutex>

#include "tidegate/memory/internal/allocator.h"

namespace tidegate {

using internal::Allocator;
using internal::Block;

[[gnu::always_inline]] inline void PointerTable::AddLocked(const Allocation& allocation) {
  blocks_.Add(allocation.data(), Allocator::Remember(allocation));
}

std::byte* PointerTable::TryAllocate(Bytes size, const Stream* stream) {
  Allocator& allocator = *allocator_;
  if (!allocator.MayBeQuick()) [[unlikely]]
    return nullptr;
  const std::scoped_lock lock(allocator.lock());
  Allocation allocation;
  if (!allocator.AllocateQuickly(size, stream, {}, allocation)) [[unlikely]]
    return nullptr;
  AddLocked(allocation);
  return allocation.data();
}

bool PointerTable::TryFree(const void* address, const Stream* stream) {
  Allocator& allocator = *allocator_;
  if (!allocator.MayBeQuick()) [[unlikely]]
    return false;
  const std::scoped_lock lock(allocator.lock());
  const size_t slot = blocks_.SlotOf(address);
  Block* const block = blocks_.At(slot);
  if (block == nullptr || (stream != nullptr && *stream != block->lane->stream) ||
      !allocator.FreeQuickly(block, block->requested)) [[unlikely]]
    return false;
  blocks_.Remove(slot);
  return true;
}

void PointerTable::Add(const Allocation& allocation) {
  if (allocation.data() == nullptr) return;
  const std::scoped_lock lock(allocator_->lock());
  AddLocked(allocation);
}

std::optional<Allocation> PointerTable::Find(const void* address) {
  if (!allocator_->process().valid()) return std::nullopt;
  const std::scoped_lock lock(allocator_->lock());
  return allocator_->Recall(blocks_.At(blocks_.SlotOf(address)), address);
}

std::optional<Allocation> PointerTable::Remove(const void* address) {
  if (!allocator_->process().valid()) return std::nullopt;
  const std::scoped_lock lock(allocator_->lock());
  const size_t slot = blocks_.SlotOf(address);
  const std::optional<Allocation> allocation = allocator_->Recall(blocks_.At(slot), address);
  if (allocation) blocks_.Remove(slot);
  return allocation;
}

}  // namespace tidegate
