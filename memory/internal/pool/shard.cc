#include "tidegate/memory/internal/pool/shard.h"

#include <algorithm>
#include <utility>

#include "absl/container/inlined_vector.h"

namespace tidegate::internal {

using State = Block::State;

Lane& Shard::OpenLane(const LaneId& id) {
  if (Lane* lane = FindLane(id)) return *lane;
  const size_t position = PositionOf(id);
  if (position >= by_position_.size()) by_position_.resize(position + 1);
  if (by_position_[position] == nullptr) {
    by_position_[position] = lanes_.emplace_back(std::make_unique<Lane>()).get();
  } else if (id.is_private()) {
    GiveToHost(*by_position_[position]);
  }
  Lane& lane = *by_position_[position];
  static_cast<LaneId&>(lane) = id;
  lane.shard = this;
  lane.first_serial = counters_.last_serial() + 1;

  // The work of the slot's earlier stream is complete. Work on other streams that it only waited
  // for may not be, and is not ordered on the new stream, so such blocks are released again.
  std::vector<Block*> unordered;
  const auto collect = [&](Block* block) {
    if (!sync_.IsComplete(block->others)) unordered.push_back(block);
  };
  lane.index.ForEach(collect);
  if (top_ != nullptr && top_->lane == &lane) collect(top_);
  for (Block* block : unordered) {
    Unlink(block);
    Release(block);
  }
  return lane;
}

void Shard::GiveToHost(const Lane& lane) {
  Lane& host = OpenLane(LaneId());
  records_.ForEach([&](Block& block) {
    if (block.lane != &lane) return;
    const State state = block.state;
    if (state == State::kFree || state == State::kPending) Detach(&block);
    block.lane = &host;
    block.own = {};
    if (state == State::kFree) Release(&block);
    if (state == State::kPending) Attach(&block);
  });
}

bool Shard::Release(Block* block) {
  if (!block->others.empty() && DeferIfUnordered(block)) return false;
  MergeAndLink(block);
  return true;
}

Block* Shard::MergeAndLink(Block* block) {
  // Either neighbour's `own` point may be the latest, and all three are of one stream.
  Point own = block->own;
  for (const Block* neighbour : {block->previous, block->next}) {
    if (Mergeable(block, neighbour)) own = std::max(own, neighbour->own);
  }
  Block* merged = block;
  if (Mergeable(block, block->previous)) merged = block->previous;
  if (Mergeable(block, block->next)) merged = block->next;
  if (merged != block && !block->others.empty()) MergeOthers(merged, block);
  ReleaseUnshared(block, own);
  return merged;
}

void Shard::MergeOthers(Block* to, Block* from) {
  to->others.Add(from->others);
  from->others.Clear();
  to->others.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
  to->NoteSharing();
}

bool Shard::DeferIfUnordered(Block* block) {
  block->others.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
  block->shared = !block->others.empty();
  // Every point must be ordered, so any that is not holds the block back.
  const Point* const blocker = std::ranges::find_if(
      block->others, [&](Point point) { return !sync_.IsOrdered(point, block->lane->stream); });
  if (blocker == block->others.end()) return false;
  Defer(block, *blocker);
  return true;
}

void Shard::Defer(Block* block, Point blocker) {
  block->blocker = blocker;
  block->state = State::kPending;
  pending_fence_.Add(block->others);
  pacer_.NotePending(block->size);
  Attach(block);
}

void Shard::ReclaimPending() {
  if (lanes_with_pending_.empty()) return;
  constexpr Epoch kLastEpoch{(uint64_t{1} << 48) - 1};
  // The lists are taken out first, because a block may go on to wait for another point.
  absl::InlinedVector<Block*, 8> lists;
  std::erase_if(lanes_with_pending_, [&](Lane* lane) {
    for (auto it = lane->pending.begin(); it != lane->pending.end();) {
      const Point blocker = it->first;
      if (sync_.IsOrdered(blocker, lane->stream)) {
        lists.push_back(it->second);
        it = lane->pending.erase(it);
      } else {  // Nor are that stream's later points.
        it = lane->pending.upper_bound(Point(blocker.stream(), kLastEpoch));
      }
    }
    return lane->pending.empty();
  });
  for (Block* next : lists) {
    while (next != nullptr) {
      Block* const block = std::exchange(next, next->next_free);
      counters_.RemovePending(block->size);
      if (DeferIfUnordered(block)) continue;
      if (on_reclaim_) on_reclaim_(block->address, block->size);
      MergeAndLink(block);
    }
  }
  if (lanes_with_pending_.empty()) pending_fence_.Clear();
  pending_fence_.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
}

void Shard::Detach(Block* block) {
  if (block->state == State::kFree) {
    Unlink(block);
    return;
  }
  counters_.RemovePending(block->size);
  Lane& lane = *block->lane;
  if (block->next_free != nullptr) block->next_free->previous_free = block->previous_free;
  if (block->previous_free != nullptr) {
    block->previous_free->next_free = block->next_free;
  } else if (block->next_free != nullptr) {
    lane.pending[block->blocker] = block->next_free;
  } else {
    lane.pending.erase(block->blocker);
    if (lane.pending.empty()) std::erase(lanes_with_pending_, &lane);
  }
}

void Shard::Attach(Block* block) {
  if (block->state == State::kFree) {
    Link(block);
    return;
  }
  counters_.AddPending(block->size);
  block->serial = ++pending_serial_;
  auto& pending = block->lane->pending;
  if (pending.empty()) lanes_with_pending_.push_back(block->lane);
  // The blocks that are freed between two polls usually wait for the same, newest point.
  const bool newest = !pending.empty() && pending.rbegin()->first == block->blocker;
  Block*& first = newest ? pending.rbegin()->second : pending[block->blocker];
  block->previous_free = nullptr;
  block->next_free = std::exchange(first, block);
  if (block->next_free != nullptr) block->next_free->previous_free = block;
}

}  // namespace tidegate::internal
