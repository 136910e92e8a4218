#include "tidegate/memory/internal/pool/locked_heap.h"

#include <algorithm>
#include <utility>

namespace tidegate::internal {

LockedHeap::LockedHeap(const SyncManager& sync, const BudgetState& budget, Bytes alignment)
    : annotating_(sync.backend().wants_annotations()),
      sync_(sync),
      budget_(budget),
      mask_(alignment.count() - 1),
      heap_(sync) {}

// The analysis cannot follow locks that are taken in a loop.
void LockedHeap::Lock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  lock_.Lock();
  for (const auto& shard : heap_.shards()) shard->Lock();
}

void LockedHeap::Unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  counters_.Rebalance();
  for (const auto& shard : heap_.shards()) shard->Unlock();
  lock_.Unlock();
}

void LockedHeap::Rebalance() { const HeapLock rebalances_when_it_unlocks(*this); }

Shard& LockedHeap::OpenShard(const LaneId& lane) {
  const size_t index = Shard::IndexOf(lane);
  if (Shard* const shard = ShardAt(index)) return *shard;
  const SpinLockHolder lock(lock_);
  if (Shard* const shard = ShardAt(index)) return *shard;
  Shard& shard = heap_.AddShard(index);
  counters_.AddShard(shard.counters());
  shards_[index] = &shard;
  open_shards_ |= uint64_t{1} << index;
  return shard;
}

void LockedHeap::HandOut(const LaneId& lane, Block* free, Bytes size, std::string_view label,
                         Allocation& allocation) {
  const bool others_used_it = free->shared && !sync_.IsComplete(free->others);
  Point birth = others_used_it ? kBirthIsNewMark : free->own;
  Block* const block = free->lane->shard->Take(free, size, allocation.size_);
  block->label = label;
  if (lane.is_private()) {
    birth = lane.graph;
    // The lane may belong to another graph by the time of the free, so the block keeps its stream.
    if (lane.stream != Stream()) block->users.push_back(lane.stream);
    // For the same reason the block must not take FreeQuickly(), which would drop the birth.
    block->shared = block->born_private = true;
  }
  allocation = AllocationOf(block, block->address, allocation.size_, birth);
}

void LockedHeap::AddUser(Block& block, const Stream& stream, Point graph_point) {
  block.others.Add(graph_point);
  // An earlier stream in the same slot has finished all its work. Dropping it bounds the list by
  // the number of slots.
  std::erase_if(block.users, [&](const Stream& user) { return user.id() == stream.id(); });
  if (stream != block.lane->stream || block.lane->is_private() ||
      block.serial < block.lane->first_serial)
    block.users.push_back(stream);
  block.NoteSharing();
}

absl::InlinedVector<Stream, 3> LockedHeap::UsersOf(const Block& block) {
  absl::InlinedVector<Stream, 3> users(block.users.begin(), block.users.end());
  // The lane's stream is left out if an earlier stream in its slot allocated the block, since that
  // one's work is complete. A private lane's stream is already among the users.
  const Lane& lane = *block.lane;
  if (block.serial >= lane.first_serial && lane.stream != Stream() && !lane.is_private())
    users.push_back(lane.stream);
  return users;
}

bool LockedHeap::FreeShared(Shard& shard, Block* block, Bytes requested, Point own) {
  if (block->born_private || block->has_extents || !block->others.empty()) return false;
  for (const Stream& user : block->users) {
    const Point mark = user.TryMark();
    if (mark == Point() || mark.stream() == own.stream()) {
      block->others.Clear();
      return false;
    }
    block->others.Add(mark);
  }
  block->users.clear();
  block->own = own;
  shard.counters().Remove(requested, block->size);
  // No event covers these marks yet, so they cannot be ordered on the block's stream.
  shard.Defer(block, *block->others.begin());
  return true;
}

bool LockedHeap::Free(const Allocation& allocation, const Fence& fence) {
  Block* const block = allocation.block_;
  if (std::exchange(block->has_extents, false)) block->lane = &SpentLaneOf(*block->lane);
  Point own;
  for (const Point point : fence) {
    // A graph may have taken over the slot of an older block's lane. That block is an input of the
    // graph, which must not reuse it, so the graph's point goes among the `others`.
    const bool is_own =
        point.stream() == block->lane->slot() &&
        (point == allocation.birth_ || sync_.StateOf(point) != PointState::kInGraph);
    if (is_own) {
      own = point;
    } else {
      block->others.Add(point);
    }
  }
  block->users.clear();
  block->born_private = false;
  block->NoteSharing();
  block->own = own;
  Shard& shard = *block->lane->shard;
  shard.counters().Remove(allocation.size_, block->size);
  return shard.Release(block);
}

Lane& LockedHeap::SpentLaneOf(const Lane& lane) {
  ++spends_;
  return lane.shard->OpenLane({.stream = lane.stream, .spent = true});
}

Ranges LockedHeap::MarkForExtents(Bytes least) {
  Ranges marked;
  HeapLock lock(*this);
  for (const auto& shard : heap_.shards()) {
    shard->records().ForEach([&](Block& block) {
      if (block.state != Block::State::kLive || block.born_private || block.size < least) return;
      block.has_extents = block.shared = true;
      marked.emplace_back(block.address, block.end());
    });
  }
  lock.Unlock();
  std::ranges::sort(marked, {}, [](std::span<std::byte> range) { return range.data(); });
  return marked;
}

void LockedHeap::AddRange(std::span<std::byte> range, Bytes small_size) {
  heap_.AddRange(range);
  small_size_ = small_size;
}

MemoryStats LockedHeap::stats() {
  if (!process_.valid()) return {};
  const HeapLock lock(*this);
  heap_.ReclaimPending();
  return counters_.Collect();
}

void LockedHeap::SetSmallSize(Bytes largest) {
  const HeapLock lock(*this);
  small_size_ = largest;
}

void LockedHeap::ResetPeaks() {
  if (!process_.valid()) return;
  const HeapLock lock(*this);
  counters_.ResetPeaks();
}

void LockedHeap::AddUsage(Usage& usage) {
  // A label lives only as long as its block, so it has to be copied under the lock. The map looks
  // labels up as views, and copies each distinct one once.
  const HeapLock lock(*this);
  heap_.ForEachBlock([&](const Block& block) {
    if (block.state == Block::State::kLive) {
      usage.live += block.size;
      usage.live_by_label[block.label] += block.size;
    } else if (block.state == Block::State::kFree || block.state == Block::State::kPending) {
      const bool complete = sync_.IsComplete(block.own) && sync_.IsComplete(block.others);
      (complete ? usage.free : usage.pending) += block.size;
    }
  });
}

std::vector<BlockInfo> LockedHeap::Blocks() {
  // The list is allocated before the scan and sorted after it, both without the lock.
  std::vector<BlockInfo> blocks;
  HeapLock lock(*this);
  const size_t records = heap_.record_count();
  lock.Unlock();
  blocks.reserve(records);

  lock.Lock();
  heap_.ReclaimPending();
  heap_.ForEachBlock([&](const Block& block) {
    if (block.state == Block::State::kHole) return;
    BlockInfo& info = blocks.emplace_back(BlockInfo{block.address, block.size});
    if (block.state == Block::State::kLive) info.state = BlockInfo::State::kLive;
    if (block.state == Block::State::kPending) info.state = BlockInfo::State::kPending;
    const Lane& lane = *block.lane;
    if (block.state == Block::State::kLive && block.serial < lane.first_serial) return;
    if (lane.stream.is_set()) info.stream = lane.stream.handle();
    if (sync_.StateOf(lane.graph) == PointState::kInGraph) info.owner = lane.graph;
  });
  lock.Unlock();

  std::ranges::sort(blocks, {}, &BlockInfo::address);
  return blocks;
}

std::vector<BlockUse> LockedHeap::Uses() {
  std::vector<BlockUse> uses;
  HeapLock lock(*this);
  heap_.ForEachBlock([&](const Block& block) {
    if (block.state == Block::State::kHole) return;
    const bool live = block.state == Block::State::kLive;
    BlockUse& use = uses.emplace_back(
        BlockUse{block.address, block.size, live, live ? block.others : block.fence()});
    if (!live) return;
    use.users = UsersOf(block);
    if (block.serial >= block.lane->first_serial) use.fence.Add(block.lane->graph);
    if (annotating_) use.label = block.label;
  });
  lock.Unlock();
  std::ranges::sort(uses, {}, &BlockUse::address);
  return uses;
}

}  // namespace tidegate::internal
