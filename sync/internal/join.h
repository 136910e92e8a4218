// A callback that waits for several points, and the joins that wait for one stream's frontier.

#ifndef TIDEGATE_SYNC_INTERNAL_JOIN_H_
#define TIDEGATE_SYNC_INTERNAL_JOIN_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/internal/frontier.h"
#include "tidegate/sync/internal/waiter_queue.h"

namespace tidegate::internal {

// Thread-safe.
class Join {
 public:
  Join(Fence points, Callback callback)
      : missing_(std::move(points)), callback_(std::move(callback)) {}

  // Runs the callback when the last point arrives, or with the first error. A point may arrive
  // twice: once as ordered and once as complete.
  void Arrive(Point point, const absl::Status& status);

  // Counts from 1 in the order of creation.
  uint64_t serial() const { return serial_; }

 private:
  static inline std::atomic<uint64_t> created_ = 0;

  const uint64_t serial_ = ++created_;
  std::mutex mu_;
  Fence missing_;      // Guarded by mu_.
  Callback callback_;  // Guarded by mu_.
};

// The joins for which it is enough that one slot's stream follows a point. Thread-safe.
class OrderedJoins {
 public:
  struct Entry {
    // Not by the join's address, or the order of releases would differ from run to run.
    auto key() const { return std::tuple(generation, point, join ? join->serial() : 0); }
    friend bool operator<(const Entry& a, const Entry& b) { return a.key() < b.key(); }

    // The tenant whose waits count.
    uint64_t generation = 0;
    Point point;
    std::shared_ptr<Join> join;
  };

  // A wait that came before this call does not find the entry, so look at the frontier after it.
  void Add(const Entry& entry);
  void Remove(const Entry& entry);

  // Removes and returns the entries at or before `point` or any of `snapshot`.
  // REQUIRES: those are already in the frontier.
  std::vector<Entry> Take(uint64_t generation, Point point, const Snapshot& snapshot);

 private:
  std::mutex mu_;
  std::set<Entry> entries_;  // Guarded by mu_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_JOIN_H_
