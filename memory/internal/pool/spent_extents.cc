#include "tidegate/memory/internal/pool/spent_extents.h"

#include <algorithm>
#include <vector>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/placement_search.h"

namespace tidegate::internal {
namespace {

constexpr absl::Duration kLongestWait = absl::Seconds(1);

bool IsOf(const Block& block, const Stream& stream) {
  return stream.is_set() && block.lane->stream == stream;
}

}  // namespace

absl::Status SpentExtents::Return(const Stream& stream, absl::Duration timeout) {
  const Work work = MarkWork(stream);
  TG_RETURN_IF_ERROR(mapper_.Await(work.own, std::min(timeout, kLongestWait)));
  TG_RETURN_IF_ERROR(mapper_.Await(work.others, std::min(timeout, Mapper::kMoment)));
  TG_RETURN_IF_ERROR(mapper_.Poll(work.all));

  const MutexLock layout_lock(mapper_.mu());
  if (mapper_.frozen()) return absl::OkStatus();
  const auto may_go = [&](const Block* block) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mapper_.mu()) {
    if (IsOf(*block, stream)) return WasAwaited(*block);
    return all_streams_at_ == locked_.spends() && sync_.IsComplete(all_streams_);
  };
  return mapper_.Release([&](const PlacementSearch& search) { return search.FindSpent(may_go); })
      .status();
}

SpentExtents::Work SpentExtents::MarkWork(const Stream& stream) {
  const MutexLock layout_lock(mapper_.mu());
  const HeapLock lock(locked_);
  const PlacementSearch search = mapper_.search();
  std::vector<Block*> spent;
  locked_.heap().ForEachSpent([&](Block* block) {
    if (search.HasExtents(block)) spent.push_back(block);
  });
  Work work;
  if (spent.empty()) {
    settled_ = locked_.spends();
    return work;
  }
  mapper_.StopMappingExtents();

  bool of_others = false;
  for (Block* const block : spent) {
    if (!IsOf(*block, stream)) {
      of_others = true;
    } else if (!WasAwaited(*block)) {
      block->own = std::max(block->own, stream.TryMark());
      work.own.Add(block->own);
    }
    work.all.Add(block->fence());
  }
  awaited_.Add(work.own);
  if (!of_others) return work;

  // A stream that the pool had not seen may be the very one that still uses a block.
  const bool unseen =
      stream.TryMark() != Point() &&
      std::ranges::find(all_streams_, stream.id(), &Point::stream) == all_streams_.end();
  if (unseen || all_streams_at_ != locked_.spends()) {
    all_streams_at_ = locked_.spends();
    all_streams_ = stream.TryMark();
    for (const auto& shard : locked_.heap().shards()) {
      for (const auto& lane : shard->lanes()) all_streams_.Add(lane->stream.TryMark());
    }
    work.others = all_streams_;
    work.others.Add(work.all);
  }
  work.all.Add(all_streams_);
  return work;
}

bool SpentExtents::WasAwaited(const Block& block) const {
  return block.own == Point() || std::ranges::any_of(awaited_, [&](Point point) {
           return point.stream() == block.own.stream() && block.own <= point;
         });
}

}  // namespace tidegate::internal
