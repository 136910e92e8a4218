// A stream's vector clock: for each other stream, the highest epoch that its future work follows.
//
// Covers() takes no lock. Everything else REQUIRES the stream's lock.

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

  // The epoch of `stream` that is followed, or 0. It may forget one that is complete.
  Epoch Get(StreamId stream) const {
    const Row& row = *row_.load(std::memory_order_acquire);
    const auto slot = static_cast<size_t>(stream);
    return slot < row.size() ? row[slot].load(std::memory_order_acquire) : Epoch{0};
  }
  bool Covers(Point point) const { return point.epoch() <= Get(point.stream()); }

  void Merge(Point point);

  // Forgets the points that are complete, so the cost follows the streams that are busy.
  Snapshot TakeSnapshot(absl::FunctionRef<bool(Point)> is_complete);

  void Clear();

 private:
  using Row = std::vector<std::atomic<Epoch>>;

  std::atomic<Epoch>& Entry(StreamId stream);

  // The last is the one in use. A reader may still hold an earlier one; as sizes double, keeping
  // them all costs less than twice the last.
  std::vector<std::unique_ptr<Row>> rows_;
  std::atomic<const Row*> row_;
  // The streams whose entries are not 0.
  std::vector<StreamId> followed_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_FRONTIER_H_
