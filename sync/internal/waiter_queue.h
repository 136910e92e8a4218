// The releases and callbacks that wait for the epochs of one timeline.
//
// Releases on one epoch are batched, so adding one is an append under a spin lock, and the poller
// takes up to a thousand in one move. The queue only stores them: the poller runs them.
// Thread-safe.

#ifndef TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_
#define TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/sync/point.h"

namespace tidegate::internal {

using Release = absl::AnyInvocable<void() &&>;
using Callback = absl::AnyInvocable<void(const absl::Status&) &&>;

inline constexpr Epoch kEveryEpoch{std::numeric_limits<uint64_t>::max()};

// Releases and callbacks that have been taken out of a queue.
struct Waiters {
  std::vector<std::vector<Release>> batches;
  std::vector<Callback> callbacks;
};

class WaiterQueue {
 public:
  // What the poller knows of the queue.
  enum class Attention : uint8_t {
    // The poller must be told to watch it.
    kUnwatched,
    // The poller has seen every waiter, and must be nudged for another.
    kSeen,
    // The poller will look at it again in any case.
    kDue,
  };

  // Both return the state before the call, on which the caller must act.
  [[nodiscard]] Attention Add(Epoch epoch, Release&& release) {
    const SpinLockHolder lock(lock_);
    if (epoch != open_epoch_ || open_batch_.size() == kBatchSize) [[unlikely]] {
      StartBatch(epoch);
    }
    open_batch_.push_back(std::move(release));
    ++releases_added_;
    return std::exchange(attention_, Attention::kDue);
  }
  [[nodiscard]] Attention Add(Epoch epoch, Callback&& callback);

  // Call it before polling a watched queue, if the next waiter should cause a nudge.
  void MarkSeen();

  // Moves whatever waits for epochs up to `through` into `out`. Returns false if that empties the
  // queue, which the poller must then stop watching.
  bool Take(Epoch through, Waiters& out);

  // The lowest epoch that anything waits for, or kEveryEpoch.
  Epoch oldest() const;
  // The highest epoch that anything has waited for.
  Epoch newest() const;
  uint64_t releases_added() const;
  // Returns how many releases and callbacks are waiting. It is slow, and meant for messages.
  size_t size() const;

 private:
  static constexpr size_t kBatchSize = 1024;

  void StartBatch(Epoch epoch) ABSL_EXCLUSIVE_LOCKS_REQUIRED(lock_);

  mutable SpinLock lock_;
  Attention attention_ ABSL_GUARDED_BY(lock_) = Attention::kUnwatched;
  Epoch open_epoch_ ABSL_GUARDED_BY(lock_){};
  std::vector<Release> open_batch_ ABSL_GUARDED_BY(lock_);
  uint64_t releases_added_ ABSL_GUARDED_BY(lock_) = 0;
  Epoch newest_ ABSL_GUARDED_BY(lock_){};
  absl::btree_multimap<Epoch, std::vector<Release>> batches_ ABSL_GUARDED_BY(lock_);
  absl::btree_multimap<Epoch, Callback> callbacks_ ABSL_GUARDED_BY(lock_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_
