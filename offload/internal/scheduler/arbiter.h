// What all the offloaders on one pool share: a mutex, one order of eviction, the queue of leases
// that wait, and the division of the budget.
//
// The mutex is never held while waiting for a disk, a stream or the budget. So the budget's
// evictor, which needs it, cannot be held up by a thread that is itself waiting for memory.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ARBITER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ARBITER_H_

#include <condition_variable>
#include <optional>

#include "absl/status/status.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/pool.h"
#include "tidegate/offload/internal/scheduler/budget_sharing.h"
#include "tidegate/offload/internal/scheduler/lease_queue.h"
#include "tidegate/offload/internal/scheduler/residency.h"

namespace tidegate::internal {

class Arbiter {
 public:
  Arbiter(const Pool& pool, const DeviceInfo& device);
  Arbiter(const Arbiter&) = delete;
  Arbiter& operator=(const Arbiter&) = delete;
  ~Arbiter();

  Mutex mu;
  SharedResidency residency ABSL_GUARDED_BY(mu);
  BudgetSharing sharing ABSL_GUARDED_BY(mu);
  LeaseQueue queue ABSL_GUARDED_BY(mu);
  // Notified when a lease in the queue may have got its turn.
  std::condition_variable queue_changed;
  // Why a storage could not be evicted for the lease that is trying for memory, if one could not.
  absl::Status eviction_error ABSL_GUARDED_BY(mu);

  // Evicts storages of any model and rank, and returns how much it freed. It releases the mutex to
  // give homes to those that have none.
  Bytes Evict(Bytes wanted, absl::Status& first_error) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu);

 private:
  // The budget's evictor.
  std::optional<Bytes> EvictForRequest(Bytes wanted) ABSL_LOCKS_EXCLUDED(mu);

  const WarningSink warn_;
  bool warned_ ABSL_GUARDED_BY(mu) = false;
  Budget budget_;
  const Budget::EvictorId evictor_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ARBITER_H_
