#include "tidegate/memory/internal/pool/heap.h"

#include "absl/strings/str_cat.h"

namespace tidegate::internal {

using State = Block::State;

Lane& Heap::OpenLane(const LaneId& id) {
  if (Lane* lane = FindLane(id)) return *lane;
  const size_t number = id.number();
  if (number >= lanes_.size()) lanes_.resize(number + 1);
  if (lanes_[number] == nullptr) {
    lanes_[number] = std::make_unique<Lane>();
    ++lane_count_;
  } else if (id.is_private()) {
    GiveToHost(*lanes_[number]);
  }
  Lane& lane = *lanes_[number];
  static_cast<LaneId&>(lane) = id;
  lane.first_serial = allocations_ + 1;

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

void Heap::GiveToHost(const Lane& lane) {
  Lane& host = OpenLane(LaneId());
  for (Block& block : records_) {
    if (block.lane != &lane || block.state == State::kUnused) continue;
    const State state = block.state;
    if (state == State::kFree || state == State::kPending) Detach(&block);
    block.lane = &host;
    block.own = {};
    if (state == State::kFree) Release(&block);
    if (state == State::kPending) Attach(&block);
  }
}

Block* Heap::NewRecord() { return &records_.emplace_back(); }

void Heap::MergeOthers(Block* block, Block* neighbour) {
  block->others.Add(neighbour->others);
  neighbour->others.Clear();
  block->others.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
  block->NoteSharing();
}

bool Heap::DeferIfUnordered(Block* block) {
  block->others.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
  // Every point must be ordered, so any that is not holds the block back.
  const Point* const blocker = std::ranges::find_if(
      block->others, [&](Point point) { return !sync_.IsOrdered(point, block->lane->stream); });
  if (blocker == block->others.end()) return false;
  block->blocker = *blocker;
  block->state = State::kPending;
  pending_fence_.Add(block->others);
  pacer_.NotePending(block->size);
  Attach(block);
  return true;
}

void Heap::ReclaimPending() {
  constexpr Epoch kLastEpoch{(uint64_t{1} << 48) - 1};
  std::vector<Block*> ordered;
  for (Lane* lane : lanes_with_pending_) {
    for (auto it = lane->pending.begin(); it != lane->pending.end();) {
      const Point blocker = it->first.first;
      if (sync_.IsOrdered(blocker, lane->stream)) {
        ordered.push_back((it++)->second);
      } else {  // Nor are that stream's later points.
        it = lane->pending.upper_bound({Point(blocker.stream(), kLastEpoch), 0});
      }
    }
  }
  for (Block* block : ordered) {
    Detach(block);
    if (DeferIfUnordered(block)) continue;
    if (on_reclaim_) on_reclaim_(block->address, block->size);
    MergeAndLink(block);
  }
  if (pending_ == Bytes()) pending_fence_.Clear();
  pending_fence_.RemoveIf([this](Point point) { return sync_.IsComplete(point); });
}

void Heap::Detach(Block* block) {
  if (block->state == State::kFree) {
    Unlink(block);
  } else if (block->state == State::kPending) {
    block->lane->pending.erase({block->blocker, block->serial});
    if (block->lane->pending.empty()) std::erase(lanes_with_pending_, block->lane);
    pending_ -= block->size;
  } else {
    holes_.erase(block->address);
    if (block == tail_) tail_ = nullptr;
  }
}

void Heap::Attach(Block* block) {
  if (block->state == State::kFree) {
    Link(block);
  } else if (block->state == State::kPending) {
    if (block->lane->pending.empty()) lanes_with_pending_.push_back(block->lane);
    block->serial = ++pending_serial_;
    block->lane->pending[{block->blocker, block->serial}] = block;
    pending_ += block->size;
  } else {
    holes_[block->address] = block;
    if (block->next == &sentinel_) tail_ = block;
  }
}

void Heap::UpdateTop() {
  for (Block* block : {top_, tail_ != nullptr ? tail_->previous : nullptr}) {
    if (block == nullptr || block->state != State::kFree) continue;
    Unlink(block);
    Link(block);
  }
}

Block* Heap::NewRange(std::span<std::byte> range) {
  Block* block = NewBlock();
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
  AddHole(NewRange(range));
}

Claim Heap::AddSegment(std::span<std::byte> segment) { return {{{NewRange(segment)}}}; }

void Heap::AddHole(Block* block) {
  block->own = {};
  block->others.Clear();
  block->lane = nullptr;
  if (block->previous->state == State::kHole) {
    Detach(block->previous);
    block = MergeWithNext(block->previous);
  }
  if (block->next->state == State::kHole) {
    Detach(block->next);
    block = MergeWithNext(block);
  }
  block->state = State::kHole;
  Attach(block);
  UpdateTop();
}

Block* Heap::Cut(Block* block, std::byte* at) {
  Detach(block);
  Block* front = SplitFront(block, Bytes(at - block->address));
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
  while (block->end() <= begin) block = block->next;
  if (block->address < begin) Cut(block, begin);
  Claim claim;
  for (bool last = false; !last; block = block->next) {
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
  for (const auto& [block, mapped] : claim.pieces) {
    if (mapped) {
      if (block->lane == nullptr) block->lane = lane;
      Release(block);
    } else {
      AddHole(block);
    }
  }
}

Block* Heap::Fuse(const Claim& claim) {
  Fence fence;
  for (const auto& [block, mapped] : claim.pieces) {
    fence.Add(block->fence());
    block->own = {};
    block->others.Clear();
  }
  Block* block = claim.pieces.front().block;
  for (size_t i = 1; i < claim.pieces.size(); ++i) MergeWithNext(block);
  block->others = std::move(fence);
  block->NoteSharing();
  return block;
}

Block* Heap::FuseInto(const Claim& claim, Lane& lane) {
  Block* block = Fuse(claim);
  block->lane = &lane;
  block->others.RemoveIf([&](Point point) {
    const bool own = point.stream() == lane.slot();
    if (own) block->own = point;
    return own || sync_.IsComplete(point);
  });
  return block;
}

Block* Heap::Adopt(const Claim& claim, Lane& lane) { return MergeAndLink(FuseInto(claim, lane)); }

Block* Heap::AdoptAlone(const Claim& claim, Lane& lane) {
  Block* block = FuseInto(claim, lane);
  Link(block);
  return block;
}

void Heap::Discard(const Claim& claim) {
  Block* block = Fuse(claim);
  if (maps_on_demand_) {
    AddHole(block);
  } else {
    block->others.Clear();
    DeleteBlock(block);
  }
}

void Heap::ForEachHole(Visitor visit) const {
  for (const auto& [address, hole] : holes_) visit(hole);
}

void Heap::ForEachCandidate(Bytes size, Visitor visit) const {
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    if (Block* block = lane != nullptr ? lane->index.Find(size) : nullptr) visit(block);
  }
  if (top_ != nullptr) visit(top_);
}

void Heap::ForEachFreed(Visitor visit, const Lane* except) const {
  for (const std::unique_ptr<Lane>& lane : lanes_) {
    if (lane == nullptr) continue;
    if (lane.get() != except) lane->index.ForEach(visit);
    for (const auto& [place, block] : lane->pending) visit(block);
  }
  if (top_ != nullptr) visit(top_);
}

void Heap::ForEachBlock(absl::FunctionRef<void(const Block&)> visit) const {
  for (const Block& block : records_) {
    if (block.state != State::kUnused) visit(block);
  }
}

absl::Status Heap::CheckInvariants(Bytes mapped) const {
  absl::Status status;
  const auto require = [&status](bool holds, const char* rule) {
    if (!holds) status.Update(absl::InternalError(absl::StrCat("broken: ", rule)));
  };
  Bytes with_memory;
  Bytes pending;
  size_t not_live = 0;
  ForEachBlock([&](const Block& block) {
    const Block* next = block.next;
    require(block.size > Bytes(), "no block is empty");
    require(block.shared || (block.others.empty() && block.users.empty()), "sharing is noted");
    require(next == &sentinel_ || (next->previous == &block && next->address == block.end()),
            "neighbours adjoin");
    if (block.state != State::kHole) with_memory += block.size;
    if (block.state != State::kLive) ++not_live;
    if (block.state == State::kPending) pending += block.size;
    if (block.state == State::kHole) require(next->state != State::kHole, "holes are merged");
    if (block.state != State::kFree) return;
    require(!Mergeable(&block, next), "a lane's free neighbours are merged");
    require((next == tail_) == (&block == top_), "the top is the free block before the tail");
    const Fence fence = block.lane->is_private() ? block.others : block.fence();
    require(!sync_.Check(block.lane->stream).ok() || sync_.IsOrdered(fence, block.lane->stream),
            "a free block is ordered on its lane");
  });
  size_t listed = holes_.size();
  ForEachFreed([&listed](Block*) { ++listed; });
  require(listed == not_live, "every block that is not live is in one list");
  require(with_memory == mapped, "the blocks add up to what is mapped");
  require(pending == pending_, "the pending blocks add up");
  return status;
}

}  // namespace tidegate::internal
