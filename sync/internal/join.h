// Join runs one callback after several points have been reached. OrderedJoins lets a stream's waits
// count as reaching a point, which is what ReleaseWhenOrdered() needs.

#ifndef TIDEGATE_SYNC_INTERNAL_JOIN_H_
#define TIDEGATE_SYNC_INTERNAL_JOIN_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/base/internal/mutex.h"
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

  // Numbers the joins from 1, in the order of creation.
  uint64_t serial() const { return serial_; }

 private:
  static inline std::atomic<uint64_t> created_ = 0;

  const uint64_t serial_ = ++created_;
  Mutex mu_;
  Fence missing_ ABSL_GUARDED_BY(mu_);
  Callback callback_ ABSL_GUARDED_BY(mu_);
};

// The joins for which a point is reached as soon as one slot's stream has waited for it.
// Thread-safe.
class OrderedJoins {
 public:
  struct Entry {
    // Ties are broken by the join's serial number. Its address would make the order of releases
    // differ from run to run.
    auto key() const { return std::tuple(generation, point, join ? join->serial() : 0); }
    friend bool operator<(const Entry& a, const Entry& b) { return a.key() < b.key(); }

    // The generation of the stream whose waits count.
    uint64_t generation = 0;
    Point point;
    std::shared_ptr<Join> join;
  };

  // A wait that came before this call has missed the entry, so the caller must check the frontier
  // afterwards.
  void Add(const Entry& entry);
  void Remove(const Entry& entry);

  // Removes and returns the entries at or before `point` or any of `snapshot`.
  // REQUIRES: those are already in the frontier.
  std::vector<Entry> Take(uint64_t generation, Point point, const Snapshot& snapshot);

 private:
  Mutex mu_;
  std::set<Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_JOIN_H_
