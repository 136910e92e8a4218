#include "tidegate/memory/internal/pool/locked_heap.h"

#include <algorithm>

namespace tidegate::internal {

LockedHeap::LockedHeap(const SyncManager& sync, const BudgetState& budget, Bytes alignment)
    : annotating_(sync.backend().wants_annotations()),
      sync_(sync),
      budget_(budget),
      mask_(alignment.count() - 1),
      heap_(sync) {}

void LockedHeap::HandOut(const LaneId& lane, Block* free, Bytes size, std::string_view label,
                         Allocation& allocation) {
  const bool others_used_it = free->shared && !sync_.IsComplete(free->others);
  MakeLive(free, size, label, allocation);
  if (lane.is_private()) {
    allocation.birth_ = lane.graph;
    // The lane may belong to another graph by the time of the free, so the block keeps its stream.
    if (lane.stream != Stream()) allocation.block_->users.push_back(lane.stream);
    // For the same reason the block must not take FreeQuickly(), which would drop the birth.
    allocation.block_->shared = true;
  } else if (others_used_it) {
    allocation.birth_ = kBirthIsNewMark;
  }
}

void LockedHeap::AddUser(const Allocation& allocation, const Stream& stream, Point graph_point) {
  Block& block = *allocation.block_;
  if (graph_point != allocation.birth_) block.others.Add(graph_point);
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

bool LockedHeap::Free(const Allocation& allocation, const Fence& fence) {
  Block* const block = allocation.block_;
  Point own;
  for (const Point point : fence) {
    // A graph may have taken over the slot of an older block's lane. That block is an input of the
    // graph, which must not reuse it, so the graph's point goes among the `others`.
    const bool is_input =
        point != allocation.birth_ && sync_.StateOf(point) == PointState::kInGraph;
    if (point.stream() == block->lane->slot() && !is_input) {
      own = point;
    } else {
      block->others.Add(point);
    }
  }
  block->users.clear();
  block->NoteSharing();
  block->own = own;
  const Bytes pending = heap_.pending();
  counters_.Remove(allocation.size_, block->size);
  heap_.Release(block);
  return heap_.pending() == pending;
}

std::optional<Allocation> LockedHeap::Restore(Block* block, const void* data) const {
  if (block == nullptr) return std::nullopt;
  Allocation allocation;
  // An arena's allocation may start some way into its block, to be aligned.
  allocation.data_ = block->address + (static_cast<const std::byte*>(data) - block->address);
  allocation.size_ = block->requested;
  allocation.birth_ = block->birth;
  allocation.owner_ = this;
  allocation.block_ = block;
  allocation.serial_ = block->serial;
  return allocation;
}

void LockedHeap::AddRange(std::span<std::byte> range, Bytes small_size) {
  heap_.AddRange(range);
  small_size_ = small_size;
}

MemoryStats LockedHeap::stats() {
  if (!process_.valid()) return {};
  const SpinLockHolder lock(*this);
  heap_.ReclaimPending();
  return counters_.stats(heap_.pending());
}

void LockedHeap::SetSmallSize(Bytes largest) {
  const SpinLockHolder lock(*this);
  small_size_ = largest;
}

void LockedHeap::ResetPeaks() {
  if (!process_.valid()) return;
  const SpinLockHolder lock(*this);
  counters_.ResetPeaks(heap_.pending());
}

void LockedHeap::AddUsage(Usage& usage) {
  // A label lives only as long as its block, so it has to be copied under the lock. The map looks
  // labels up as views, and copies each distinct one once.
  const SpinLockHolder lock(*this);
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
  SpinLockHolder lock(*this);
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
  SpinLockHolder lock(*this);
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
