// The state behind a Budget: the count, the queue of requests that wait, and who can give way.
//
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_BUDGET_STATE_H_
#define TIDEGATE_MEMORY_INTERNAL_BUDGET_STATE_H_

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/memory/budget.h"

namespace tidegate::internal {

// Where a budget's bytes are, for messages.
struct Usage {
  Bytes live;
  Bytes pending;
  Bytes free;
  std::map<std::string, Bytes> live_by_label;
};

// A pool or arena that draws on a budget.
class BudgetClient {
 public:
  virtual ~BudgetClient() = default;

  // Gives back up to about `wanted` bytes without waiting, and returns how many.
  virtual absl::StatusOr<Bytes> Shrink(Bytes wanted) = 0;
  // What it could give back once all pending work is complete.
  virtual Bytes Releasable() = 0;
  virtual void AddUsage(Usage& usage) = 0;
};

// By how much a request does not fit.
struct Shortfall {
  Bytes now;
  // Once the requester's own pending frees are complete.
  Bytes eventually;
};

class BudgetState {
 public:
  struct Request {
    // Does what it can without waiting. Returns nothing once the request is met.
    absl::FunctionRef<absl::StatusOr<std::optional<Shortfall>>()> attempt;
    // "cannot allocate ...", for the error.
    absl::FunctionRef<std::string()> describe;
    // The holder that `attempt` shrinks itself, if any.
    const BudgetClient* requester = nullptr;
    absl::Duration timeout;
  };

  BudgetState(Bytes limit, Clock& clock) : clock_(clock), limit_(limit) {}

  const ProcessStamp& process() const { return process_; }

  Bytes limit() const { return limit_.load(std::memory_order_relaxed); }
  Bytes used() const;
  Bytes peak() const;
  Bytes headroom() const;

  [[nodiscard]] bool TryCharge(Bytes size);
  void Credit(Bytes size);
  absl::Status SetLimit(Bytes limit, absl::Duration timeout);

  // While true, requests must go through Serve() so that they do not overtake.
  bool has_waiters() const { return has_waiters_.load(std::memory_order_relaxed); }

  // Repeats the attempt in its turn, making room between tries, until it succeeds or cannot.
  absl::Status Serve(const Request& request);
  // `what`, followed by where the budget's bytes are.
  std::string Explain(const std::string& what);

  void AddHolder(std::weak_ptr<BudgetClient> holder);
  Budget::EvictorId AddEvictor(Budget::Evictor evictor);
  void RemoveEvictor(Budget::EvictorId id);

 private:
  class Waiter;

  absl::Status MakeRoom(const Request& request, Backoff& patience);
  absl::Status TimedOut(const Request& request);
  std::vector<std::shared_ptr<BudgetClient>> Holders(const BudgetClient* except);
  Bytes Evict(Bytes wanted);

  const ProcessStamp process_;
  Clock& clock_;
  Notifier bell_;
  std::atomic<bool> has_waiters_ = false;  // Written under mu_.
  std::atomic<Bytes> limit_;               // Written under mu_.

  mutable std::mutex mu_;
  // All guarded by mu_.
  Bytes used_;
  Bytes peak_;
  std::list<const Waiter*> queue_;
  std::vector<std::weak_ptr<BudgetClient>> holders_;

  struct EvictorSlot {
    // Held while it runs, so that removal can wait for that. An evictor may remove itself.
    std::recursive_mutex running;
    bool removed = false;  // Guarded by `running`.
    Budget::Evictor evict;
  };
  std::map<Budget::EvictorId, std::shared_ptr<EvictorSlot>> evictors_;  // Guarded by mu_.
  uint64_t evictors_added_ = 0;                                         // Guarded by mu_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_BUDGET_STATE_H_
