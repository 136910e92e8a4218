// The releases and callbacks that wait for the epochs of one timeline.
//
// Releases on one epoch are batched, so adding one is an append under a spin lock and the poller
// takes a thousand in one move. Thread-safe. It never runs what it holds.

#ifndef TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_
#define TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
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

// Waiters that have left their queue.
struct Waiters {
  std::vector<std::vector<Release>> batches;
  std::vector<Callback> callbacks;
};

class WaiterQueue {
 public:
  // Both return true if the queue was unwatched. The caller must then hand it to the poller.
  [[nodiscard]] bool Add(Epoch epoch, Release&& release) {
    const std::scoped_lock lock(lock_);
    if (epoch != open_epoch_ || open_batch_.size() == kBatchSize) [[unlikely]] {
      StartBatch(epoch);
    }
    open_batch_.push_back(std::move(release));
    ++releases_added_;
    return !std::exchange(watched_, true);
  }
  [[nodiscard]] bool Add(Epoch epoch, Callback&& callback);

  // Moves what waits for epochs up to `through` into `out`. Returns false if that empties the
  // queue, which is then unwatched.
  bool Take(Epoch through, Waiters& out);

  // The highest epoch that anything has waited for.
  Epoch newest() const;
  uint64_t releases_added() const;
  // How many releases and callbacks wait. It counts them, so it is for messages.
  size_t size() const;

 private:
  static constexpr size_t kBatchSize = 1024;

  // REQUIRES: lock_ is held.
  void StartBatch(Epoch epoch);

  mutable SpinLock lock_;
  // All guarded by lock_.
  bool watched_ = false;
  Epoch open_epoch_{};
  std::vector<Release> open_batch_;
  uint64_t releases_added_ = 0;
  Epoch newest_{};
  absl::btree_multimap<Epoch, std::vector<Release>> batches_;
  absl::btree_multimap<Epoch, Callback> callbacks_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_WAITER_QUEUE_H_
