// A stream's vector clock: for each other stream, the highest epoch that its future work follows.
//
// Get() and Covers() may be called on any thread without a lock. The other methods change the
// frontier, and only its Timeline calls them, one at a time.

#ifndef TIDEGATE_SYNC_INTERNAL_FRONTIER_H_
#define TIDEGATE_SYNC_INTERNAL_FRONTIER_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

// A frontier at one moment, without the points that were already complete.
using Snapshot = absl::InlinedVector<Point, 3>;

class Frontier {
 public:
  Frontier();

  // Returns the highest epoch of `stream` that this stream has waited for, or 0. An epoch that is
  // complete may have been dropped.
  Epoch Get(StreamId stream) const {
    const Row& row = *row_.load(std::memory_order_acquire);
    const auto slot = static_cast<size_t>(stream);
    return slot < row.size() ? row[slot].load(std::memory_order_acquire) : Epoch{0};
  }
  bool Covers(Point point) const { return point.epoch() <= Get(point.stream()); }

  void Merge(Point point);

  // Copies the frontier, and drops the points that are complete, so that the cost depends only on
  // the number of busy streams.
  Snapshot TakeSnapshot(absl::FunctionRef<bool(Point)> is_complete);

  void Clear();

 private:
  using Row = std::vector<std::atomic<Epoch>>;

  std::atomic<Epoch>& Entry(StreamId stream);

  // Every array that the frontier has had; the last is in use. Old ones are kept because a
  // lock-free reader may still be in one. Sizes double, so all of them take less than twice the
  // last.
  std::vector<std::unique_ptr<Row>> rows_;
  std::atomic<const Row*> row_;
  // The streams whose entries are not 0.
  std::vector<StreamId> followed_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_FRONTIER_H_
