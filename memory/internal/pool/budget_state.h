// The state behind a Budget: the bytes in use, the queue of waiting requests, and the pools and
// evictors that can free memory for them.
//
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_BUDGET_STATE_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_BUDGET_STATE_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/memory/budget.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// A breakdown of what a budget's bytes are used for, for error messages.
struct Usage {
  Bytes live;
  Bytes pending;
  Bytes free;
  absl::flat_hash_map<std::string, Bytes> live_by_label;
};

// A pool or arena that draws on a budget.
class BudgetClient {
 public:
  virtual ~BudgetClient() = default;

  // Gives back up to about `wanted` bytes without waiting, and returns how many.
  virtual absl::StatusOr<Bytes> Shrink(Bytes wanted) = 0;
  // Returns how many bytes it could give back once all pending work is complete.
  virtual Bytes Releasable() = 0;
  virtual void AddUsage(Usage& usage) = 0;
  // Marks each lazy stream of that manager which has allocated from it.
  virtual Fence MarkStreams(const SyncManager& /*sync*/) { return {}; }
};

// The number of bytes by which a request does not fit.
struct Shortfall {
  Bytes now;
  // What it will still lack once the requester's own pending frees are complete.
  Bytes eventually;
};

class BudgetState {
 public:
  struct Request {
    // Does what it can without waiting. Returns nothing once the request is met.
    absl::FunctionRef<absl::StatusOr<std::optional<Shortfall>>()> attempt;
    // Returns the start of the error message: "cannot allocate ...".
    absl::FunctionRef<std::string()> describe;
    // The client that `attempt` shrinks itself, if any.
    const BudgetClient* requester = nullptr;
    absl::Duration timeout;
  };

  BudgetState(Bytes limit, Clock& clock) : clock_(clock), limit_(limit) {}

  const ProcessStamp& process() const { return process_; }

  Bytes limit() const { return limit_.load(std::memory_order_relaxed); }
  Bytes used() const;
  Bytes peak() const;
  Bytes headroom() const;
  // These two ask all clients.
  Bytes Releasable();
  Fence MarkStreams(const SyncManager& sync);

  [[nodiscard]] bool TryCharge(Bytes size);
  void Credit(Bytes size);
  absl::Status SetLimit(Bytes limit, absl::Duration timeout);

  // While true, requests must go through Serve() so that they do not overtake.
  bool has_waiters() const { return has_waiters_.load(std::memory_order_relaxed); }

  // Queues the request behind earlier ones. Then repeats its attempt, making room between tries,
  // until it succeeds or cannot.
  absl::Status Serve(const Request& request);
  // Returns `what`, followed by a breakdown of the budget's bytes.
  std::string Explain(const std::string& what);

  void AddClient(std::weak_ptr<BudgetClient> client);
  Budget::EvictorId AddEvictor(Budget::Evictor evictor);
  void RemoveEvictor(Budget::EvictorId id);

 private:
  class EvictorSlot;
  class Waiter;

  absl::Status MakeRoom(const Request& request, Backoff& backoff);
  absl::Status TimedOut(const Request& request);
  std::vector<std::shared_ptr<BudgetClient>> Clients(const BudgetClient* except);
  // Unset if nothing was freed, but an evictor wants to be asked again.
  std::optional<Bytes> Evict(Bytes wanted);

  const ProcessStamp process_;
  Clock& clock_;
  Notifier notifier_;
  // These two are read without a lock, and change only under mu_.
  std::atomic<bool> has_waiters_ = false;
  std::atomic<Bytes> limit_;

  mutable Mutex mu_;
  Bytes used_ ABSL_GUARDED_BY(mu_);
  Bytes peak_ ABSL_GUARDED_BY(mu_);
  std::list<const Waiter*> queue_ ABSL_GUARDED_BY(mu_);
  std::vector<std::weak_ptr<BudgetClient>> clients_ ABSL_GUARDED_BY(mu_);

  std::map<Budget::EvictorId, std::shared_ptr<EvictorSlot>> evictors_ ABSL_GUARDED_BY(mu_);
  uint64_t evictors_added_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_BUDGET_STATE_H_
