#include "tidegate/memory/internal/pool/heap.h"

#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

using State = Block::State;

const Shard* ShardOf(const Block* block) {
  return block->lane != nullptr ? block->lane->shard : nullptr;
}

void ForEachPending(const Lane& lane, Heap::Visitor visit) {
  for (const auto& [blocker, first] : lane.pending) {
    for (Block* block = first; block != nullptr; block = block->next_free) visit(block);
  }
}

}  // namespace

Shard& Heap::AddShard(size_t index) {
  return *shards_.emplace_back(std::make_unique<Shard>(index, sync_, on_reclaim_));
}

Lane* Heap::FindLane(const LaneId& id) const {
  for (const auto& shard : shards_) {
    if (Lane* lane = shard->FindLane(id)) return lane;
  }
  return nullptr;
}

size_t Heap::lane_count() const {
  size_t count = 0;
  for (const auto& shard : shards_) count += shard->lanes().size();
  return count;
}

size_t Heap::record_count() const {
  size_t count = records_.size();
  for (const auto& shard : shards_) count += shard->records().size();
  return count;
}

void Heap::ReclaimPending() {
  for (const auto& shard : shards_) shard->ReclaimPending();
}

void Heap::Detach(Block* block) {
  if (block->state != State::kHole) {
    block->lane->shard->Detach(block);
    return;
  }
  holes_.erase(block->address);
  if (block == tail_) tail_ = nullptr;
}

void Heap::Attach(Block* block) {
  if (block->state != State::kHole) {
    block->lane->shard->Attach(block);
    return;
  }
  holes_[block->address] = block;
  if (block->next == &sentinel_) tail_ = block;
}

void Heap::Erase(Block* first, Block* last) {
  while (first->previous->is_boundary()) first = first->previous;
  const Block* const end = last->after();
  while (first != end) {
    Block* const block = std::exchange(first, first->next);
    if (block == last_boundary_) last_boundary_ = nullptr;
    block->others.Clear();
    RecordsOf(block->lane).Delete(block);
  }
}

Block* Heap::Replace(Block* first, Block* last, Lane* lane) {
  Block* const left = first->before();
  Block* const right = last->after();
  Block* const block = RecordsOf(lane).New();
  block->address = first->address;
  block->size = Bytes(last->end() - first->address);
  block->lane = lane;
  block->own = {};
  block->shared = false;
  block->state = State::kClaimed;
  Erase(first, last);
  Join(left, block);
  Join(block, right);
  return block;
}

void Heap::Join(Block* left, Block* right) {
  const auto append = [&left](Block* block) {
    left->next = block;
    block->previous = std::exchange(left, block);
  };
  if (ShardOf(left) != ShardOf(right)) {
    for (Lane* const lane : {left->lane, right->lane}) {
      if (lane == nullptr) continue;
      Block* const boundary = RecordsOf(lane).New();
      boundary->lane = lane;
      boundary->state = State::kBoundary;
      append(boundary);
    }
  }
  append(right);
}

void Heap::UpdateTop() {
  if (last_boundary_ != nullptr) last_boundary_->state = State::kBoundary;
  last_boundary_ = tail_ != nullptr && tail_->previous->is_boundary() ? tail_->previous : nullptr;
  if (last_boundary_ != nullptr) last_boundary_->state = State::kLastBoundary;
  const auto relink = [this](Block* block) {
    if (block == nullptr || block->state != State::kFree) return;
    Detach(block);
    Attach(block);
  };
  for (const auto& shard : shards_) relink(shard->top());
  if (last_boundary_ != nullptr) relink(last_boundary_->previous);
}

Block* Heap::NewRange(std::span<std::byte> range) {
  Block* block = records_.New();
  block->address = range.data();
  block->size = Bytes(range.size());
  block->previous = block->next = &sentinel_;
  block->lane = nullptr;
  block->own = {};
  block->state = State::kClaimed;
  return block;
}

void Heap::AddRange(std::span<std::byte> range) {
  maps_on_demand_ = true;
  Block* const block = NewRange(range);
  AddHole(block, block);
}

Claim Heap::AddSegment(std::span<std::byte> segment) { return {{{NewRange(segment)}}}; }

void Heap::AddHole(Block* first, Block* last) {
  if (first->before()->state == State::kHole) Detach(first = first->before());
  if (last->after()->state == State::kHole) Detach(last = last->after());
  Block* const hole = Replace(first, last, nullptr);
  hole->state = State::kHole;
  Attach(hole);
  UpdateTop();
}

Block* Heap::Cut(Block* block, std::byte* at) {
  Detach(block);
  Block* front = RecordsOf(block->lane).SplitFront(block, Bytes(at - block->address));
  front->state = block->state;
  front->own = block->own;
  front->others = block->others;
  front->NoteSharing();
  front->blocker = block->blocker;
  Attach(front);
  Attach(block);
  return front;
}

Claim Heap::ClaimRange(Block* first, std::byte* begin, std::byte* end) {
  Block* block = first;
  while (block->end() <= begin) block = block->after();
  if (block->address < begin) Cut(block, begin);
  Claim claim;
  for (bool last = false; !last; block = block->after()) {
    last = block->end() >= end;
    if (block->end() > end) block = Cut(block, end);
    claim.pieces.push_back({block, block->state != State::kHole});
    if (on_reclaim_ && block->state == State::kPending) on_reclaim_(block->address, block->size);
    Detach(block);
    block->state = State::kClaimed;
  }
  UpdateTop();
  return claim;
}

void Heap::Restore(const Claim& claim, Lane* lane) {
  for (auto [block, mapped] : claim.pieces) {
    if (!mapped) {
      AddHole(block, block);
      continue;
    }
    if (block->lane == nullptr) {
      block = Replace(block, block, lane);
      UpdateTop();
    }
    block->lane->shard->Release(block);
  }
}

Block* Heap::Fuse(const Claim& claim, Lane& lane) {
  Fence fence;
  for (const auto& [block, mapped] : claim.pieces) fence.Add(block->fence());
  Block* const block = Replace(claim.pieces.front().block, claim.pieces.back().block, &lane);
  UpdateTop();
  for (const Point point : fence) {
    if (point.stream() == lane.slot()) {
      block->own = point;
    } else if (!sync_.IsComplete(point)) {
      block->others.Add(point);
    }
  }
  block->NoteSharing();
  return block;
}

Block* Heap::Adopt(const Claim& claim, Lane& lane) {
  return lane.shard->MergeAndLink(Fuse(claim, lane));
}

Block* Heap::AdoptAlone(const Claim& claim, Lane& lane) {
  Block* const block = Fuse(claim, lane);
  block->state = State::kFree;
  Attach(block);
  return block;
}

void Heap::Discard(const Claim& claim) {
  Block* const first = claim.pieces.front().block;
  Block* const last = claim.pieces.back().block;
  if (maps_on_demand_) {
    AddHole(first, last);
  } else {
    Erase(first, last);
  }
}

void Heap::ForEachHole(Visitor visit) const {
  for (const auto& [address, hole] : holes_) visit(hole);
}

void Heap::ForEachCandidate(Bytes size, Visitor visit) const {
  for (const auto& shard : shards_) {
    for (const auto& lane : shard->lanes()) {
      if (Block* block = lane->index.Find(size)) visit(block);
    }
    if (shard->top() != nullptr) visit(shard->top());
  }
}

void Heap::ForEachFreed(Visitor visit, const Lane* except) const {
  for (const auto& shard : shards_) {
    for (const auto& lane : shard->lanes()) {
      if (lane.get() != except) lane->index.ForEach(visit);
      ForEachPending(*lane, visit);
    }
    if (shard->top() != nullptr) visit(shard->top());
  }
}

void Heap::ForEachSpent(Visitor visit) const {
  for (const auto& shard : shards_) {
    for (const auto& lane : shard->lanes()) {
      if (!lane->spent) continue;
      lane->index.ForEach(visit);
      ForEachPending(*lane, visit);
    }
    if (shard->top() != nullptr && shard->top()->lane->spent) visit(shard->top());
  }
}

void Heap::ForEachBlock(absl::FunctionRef<void(const Block&)> visit) {
  records_.ForEach(visit);
  for (const auto& shard : shards_) shard->records().ForEach(visit);
}

absl::Status Heap::CheckInvariants(Bytes mapped, Bytes pending) {
  absl::Status status;
  const auto require = [&status](bool holds, const char* rule) {
    if (!holds) status.Update(absl::InternalError(absl::StrCat("broken: ", rule)));
  };
  Bytes with_memory;
  Bytes pending_blocks;
  size_t not_live = 0;
  ForEachBlock([&](const Block& block) {
    const Block* const next = block.after();
    require(block.size > Bytes(), "no block is empty");
    require(block.shared || (block.others.empty() && block.users.empty()), "sharing is noted");
    require(next == &sentinel_ || (next->before() == &block && next->address == block.end()),
            "neighbours adjoin");
    require(block.lane == nullptr || (ShardOf(block.previous) == ShardOf(&block) &&
                                      ShardOf(block.next) == ShardOf(&block)),
            "a shard's links stay inside it");
    require(ShardOf(next) != ShardOf(&block) || block.next == next,
            "a boundary is only between shards");
    if (block.state != State::kHole) with_memory += block.size;
    if (block.state != State::kLive) ++not_live;
    if (block.state == State::kPending) pending_blocks += block.size;
    if (block.state == State::kHole) require(next->state != State::kHole, "holes are merged");
    if (block.state != State::kFree) return;
    require(!Shard::Mergeable(&block, next), "a lane's free neighbours are merged");
    require((next == tail_) == (&block == block.lane->shard->top()),
            "the top is the free block before the tail");
    const Fence fence = block.lane->is_private() ? block.others : block.fence();
    require(!sync_.Check(block.lane->stream).ok() || sync_.IsOrdered(fence, block.lane->stream),
            "a free block is ordered on its lane");
  });
  size_t listed = holes_.size();
  ForEachFreed([&listed](Block*) { ++listed; });
  require(listed == not_live, "every block that is not live is in one list");
  require(with_memory == mapped, "the blocks add up to what is mapped");
  require(pending_blocks == pending, "the pending blocks add up");
  return status;
}

}  // namespace tidegate::internal
