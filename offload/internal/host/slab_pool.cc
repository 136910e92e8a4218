#include "tidegate/offload/internal/host/slab_pool.h"

#include <algorithm>
#include <cstdint>

#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/io/file.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kPage = File::kDirectAlignment;
// Between these bounds a slab is an eighth of what the pool holds, so little of it stays unused.
constexpr Bytes kSmallestSlab = 1_MiB;
constexpr Bytes kLargestSlab = 64_MiB;

}  // namespace

SlabPool::~SlabPool() { ReleaseEmptySlabs(/*keep_spare=*/false); }

Bytes SlabPool::used() const {
  const MutexLock lock(mu_);
  return used_;
}

std::optional<SlabPool::Block> SlabPool::Allocate(Bytes size) {
  {
    const MutexLock lock(mu_);
    for (Slab& slab : slabs_) {
      if (std::optional<Block> block = Cut(slab, size)) return block;
    }
  }
  // The spare slab is too small, and its share of the quota may be needed.
  ReleaseEmptySlabs(/*keep_spare=*/false);
  std::optional<Slab> slab = NewSlab(size);
  if (!slab) return std::nullopt;
  const MutexLock lock(mu_);
  return Cut(slabs_.emplace_front(*std::move(slab)), size);
}

std::optional<SlabPool::Slab> SlabPool::NewSlab(Bytes request) {
  const Budget budget = arena_.budget();
  const Bytes room = std::min(quota_->room(), Excess(budget.limit(), budget.used()));
  if (request > room) return std::nullopt;
  // Sizes tend to repeat, so a whole multiple of this one leaves the smallest remainder.
  const Bytes usual = std::clamp(quota_->used() / 8, kSmallestSlab, kLargestSlab);
  const Bytes size = std::max(request, RoundDown(std::min(usual, room), request));
  std::optional<Quota::Charge> charge = quota_->TryCharge(size);
  if (!charge || !arena_.Reserve(size).ok()) return std::nullopt;

  // The chunk that was just reserved starts on a page, and has no room for padding. Only if the
  // arena answers with other memory is the alignment asked for.
  const AllocateOptions options = {.label = "homes of storages", .timeout = absl::ZeroDuration()};
  absl::StatusOr<Allocation> memory = arena_.Allocate(size, PinnedArena::kAlignment, options);
  if (memory.ok() && reinterpret_cast<uintptr_t>(memory->data()) % kPage.count() != 0) {
    arena_.Free(*memory, {}).IgnoreError();
    memory = arena_.Allocate(size, kPage, options);
  }
  if (!memory.ok()) return std::nullopt;
  // The system may have refused to pin, and a copy on a stream would then block its caller.
  const bool pinned = arena_.pinned() == arena_.stats().reserved;
  return Slab{*memory, *std::move(charge), pinned, FreeList(size.count())};
}

std::optional<SlabPool::Block> SlabPool::Cut(Slab& slab, Bytes size) {
  const std::optional<Interval> block = slab.free.Take(size.count());
  if (!block) return std::nullopt;
  slab.used += size;
  used_ += size;
  std::byte* const memory = slab.memory.data() + block->start;
  auto release = [pool = shared_from_this(), &slab, block = *block,
                  process = ProcessStamp()](const void* /*memory*/) mutable {
    if (process.valid()) {
      std::exchange(pool, nullptr)->Free(slab, block);
    } else {
      Leak(std::move(pool));
    }
  };
  return Block{memory, slab.pinned, std::shared_ptr<const void>(memory, std::move(release))};
}

void SlabPool::Free(Slab& slab, Interval block) {
  MutexLock lock(mu_);
  slab.free.Put(block);
  slab.used -= Bytes(block.size);
  used_ -= Bytes(block.size);
  if (slab.used > 0_B) return;
  lock.Unlock();
  ReleaseEmptySlabs(/*keep_spare=*/true);
}

void SlabPool::ReleaseEmptySlabs(bool keep_spare) {
  std::list<Slab> empty;
  MutexLock lock(mu_);
  for (auto next = slabs_.begin(); next != slabs_.end();) {
    const auto slab = next++;
    if (slab->used > 0_B) continue;
    if (slab->memory.size() <= kLargestSlab && std::exchange(keep_spare, false)) continue;
    empty.splice(empty.end(), slabs_, slab);
  }
  lock.Unlock();
  if (empty.empty()) return;
  for (const Slab& slab : empty) arena_.Free(slab.memory, {}).IgnoreError();
  arena_.Trim().IgnoreError();
}

}  // namespace tidegate::internal
