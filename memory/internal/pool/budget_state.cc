#include "tidegate/memory/internal/pool/budget_state.h"

#include <algorithm>
#include <functional>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

// One registered evictor. Remove() waits for a call that is running on another thread.
class BudgetState::EvictorSlot {
 public:
  explicit EvictorSlot(Budget::Evictor evict) : evict_(std::move(evict)) {}

  std::optional<Bytes> Evict(Bytes wanted) {
    const Lock lock(running_);
    return removed_ ? Bytes() : evict_(wanted);
  }

  void Remove() {
    const Lock lock(running_);
    removed_ = true;
  }

 private:
  // The mutex is recursive because an evictor may remove itself.
  struct ABSL_LOCKABLE RecursiveMutex : std::recursive_mutex {};
  class ABSL_SCOPED_LOCKABLE Lock {
   public:
    explicit Lock(RecursiveMutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : lock_(mutex) {}
    ~Lock() ABSL_UNLOCK_FUNCTION() = default;

   private:
    const std::scoped_lock<std::recursive_mutex> lock_;
  };

  const Budget::Evictor evict_;
  RecursiveMutex running_;
  bool removed_ ABSL_GUARDED_BY(running_) = false;
};

// Keeps a request's place in the budget's queue, for as long as it lives.
class BudgetState::Waiter {
 public:
  explicit Waiter(BudgetState& budget) : budget_(budget) {
    const MutexLock lock(budget_.mu_);
    position_ = budget_.queue_.insert(budget_.queue_.end(), this);
    budget_.has_waiters_ = true;
  }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    {
      const MutexLock lock(budget_.mu_);
      budget_.queue_.erase(position_);
      budget_.has_waiters_ = !budget_.queue_.empty();
    }
    budget_.notifier_.Notify();
  }

  bool is_first() const {
    const MutexLock lock(budget_.mu_);
    return budget_.queue_.front() == this;
  }

 private:
  BudgetState& budget_;
  std::list<const Waiter*>::iterator position_;
};

Bytes BudgetState::used() const {
  const MutexLock lock(mu_);
  return used_;
}

Bytes BudgetState::peak() const {
  const MutexLock lock(mu_);
  return peak_;
}

Bytes BudgetState::headroom() const {
  const MutexLock lock(mu_);
  return limit() - used_;
}

bool BudgetState::TryCharge(Bytes size) {
  const MutexLock lock(mu_);
  if (size > limit() - used_) return false;
  used_ += size;
  peak_ = std::max(peak_, used_);
  return true;
}

void BudgetState::Credit(Bytes size) {
  const MutexLock lock(mu_);
  used_ -= size;
}

absl::Status BudgetState::SetLimit(Bytes limit, absl::Duration timeout) {
  const auto attempt = [&]() -> absl::StatusOr<std::optional<Shortfall>> {
    const MutexLock lock(mu_);
    if (used_ > limit) return Shortfall{used_ - limit, used_ - limit};
    limit_ = limit;
    return std::nullopt;
  };
  // Raising the limit must not queue behind the requests that it would let through.
  if (!attempt()->has_value()) {
    notifier_.Notify();
    return absl::OkStatus();
  }
  const auto describe = [limit] { return absl::StrCat("cannot lower the budget to ", limit); };
  return Serve({.attempt = attempt, .describe = describe, .timeout = timeout});
}

absl::Status BudgetState::Serve(const Request& request) {
  // A callback cannot queue: it may be running on behalf of the request at the head.
  const bool may_queue = !CallbackScope::active();
  if (may_queue && !has_waiters()) {
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, request.attempt());
    if (!shortfall) return absl::OkStatus();
  }
  Backoff backoff(clock_, notifier_, request.timeout);
  if (!may_queue) return MakeRoom(request, backoff);
  const Waiter waiter(*this);
  while (!waiter.is_first()) {
    if (!backoff.Pause()) return TimedOut(request);
  }
  return MakeRoom(request, backoff);
}

absl::Status BudgetState::MakeRoom(const Request& request, Backoff& backoff) {
  // Nobody can evict more than there is, so this ends the loop even if an evictor overstates.
  Bytes evictable = CallbackScope::active() ? Bytes() : used();
  while (true) {
    const Bytes used_before = used();
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, request.attempt());
    if (!shortfall) return absl::OkStatus();

    Bytes released;
    Bytes coming;
    for (const std::shared_ptr<BudgetClient>& client : Clients(request.requester)) {
      if (released >= shortfall->now) break;
      TG_ASSIGN_OR_RETURN(const Bytes shrunk, client->Shrink(shortfall->now - released));
      released += shrunk;
      coming += client->Releasable();
    }
    if (released > Bytes()) continue;
    // Another thread may have given memory back since the attempt. Neither `released` nor `coming`
    // counts that, so try again.
    if (used() < used_before) continue;

    if (coming < shortfall->eventually) {
      const std::optional<Bytes> evicted =
          evictable > Bytes() ? Evict(shortfall->eventually - coming) : Bytes();
      if (evicted == Bytes()) return absl::ResourceExhaustedError(Explain(request.describe()));
      if (evicted) {
        evictable -= std::min(evictable, *evicted);
        continue;
      }
    }
    if (CallbackScope::active()) {
      return absl::FailedPreconditionError(
          Explain(request.describe() + " without waiting, which a callback or evictor may not do"));
    }
    if (!backoff.Pause()) return TimedOut(request);
  }
}

absl::Status BudgetState::TimedOut(const Request& request) {
  if (request.timeout <= absl::ZeroDuration()) {
    return absl::ResourceExhaustedError(Explain(request.describe() + " without waiting"));
  }
  return absl::DeadlineExceededError(Explain(
      absl::StrCat(request.describe(), " after waiting ", absl::FormatDuration(request.timeout))));
}

std::string BudgetState::Explain(const std::string& what) {
  Usage usage;
  for (const std::shared_ptr<BudgetClient>& client : Clients(nullptr)) client->AddUsage(usage);
  std::string text = absl::StrCat(what, ": the budget is ", limit(), ", with ", usage.live,
                                  " live, ", usage.pending, " pending and ", usage.free, " free");
  std::vector<std::pair<Bytes, std::string>> largest;
  largest.reserve(usage.live_by_label.size());
  for (const auto& [label, size] : usage.live_by_label) largest.emplace_back(size, label);
  std::ranges::sort(largest, std::greater());
  if (largest.size() == 1 && largest[0].second.empty()) largest.clear();
  constexpr size_t kMostNamed = 5;
  for (size_t i = 0; i < std::min(largest.size(), kMostNamed); ++i) {
    const auto& [size, label] = largest[i];
    absl::StrAppend(&text, i == 0 ? ". The largest holders: " : ", ",
                    label.empty() ? "unlabelled" : absl::StrCat("\"", label, "\""), " ", size);
  }
  return text + ". Raise the budget or free memory.";
}

Bytes BudgetState::Releasable() {
  Bytes sum;
  for (const std::shared_ptr<BudgetClient>& client : Clients(nullptr)) sum += client->Releasable();
  return sum;
}

Fence BudgetState::MarkStreams(const SyncManager& sync) {
  Fence marks;
  for (const std::shared_ptr<BudgetClient>& client : Clients(nullptr))
    marks.Add(client->MarkStreams(sync));
  return marks;
}

void BudgetState::AddClient(std::weak_ptr<BudgetClient> client) {
  const MutexLock lock(mu_);
  std::erase_if(clients_, [](const std::weak_ptr<BudgetClient>& known) { return known.expired(); });
  clients_.push_back(std::move(client));
}

std::vector<std::shared_ptr<BudgetClient>> BudgetState::Clients(const BudgetClient* except) {
  std::vector<std::shared_ptr<BudgetClient>> clients;
  const MutexLock lock(mu_);
  for (const std::weak_ptr<BudgetClient>& weak : clients_) {
    std::shared_ptr<BudgetClient> client = weak.lock();
    if (client != nullptr && client.get() != except) clients.push_back(std::move(client));
  }
  return clients;
}

Budget::EvictorId BudgetState::AddEvictor(Budget::Evictor evictor) {
  auto slot = evictor ? std::make_shared<EvictorSlot>(std::move(evictor)) : nullptr;
  const MutexLock lock(mu_);
  const Budget::EvictorId id{++evictors_added_};
  if (slot != nullptr) evictors_[id] = std::move(slot);
  return id;
}

void BudgetState::RemoveEvictor(Budget::EvictorId id) {
  MutexLock lock(mu_);
  const auto entry = evictors_.extract(id);
  lock.Unlock();
  if (entry) entry.mapped()->Remove();
}

std::optional<Bytes> BudgetState::Evict(Bytes wanted) {
  MutexLock lock(mu_);
  const auto evictors = evictors_;
  lock.Unlock();
  const CallbackScope scope;
  Bytes evicted;
  bool ask_again = false;
  for (const auto& [id, slot] : evictors) {
    if (evicted >= wanted) break;
    const std::optional<Bytes> freed = slot->Evict(wanted - evicted);
    evicted += freed.value_or(Bytes());
    ask_again = ask_again || !freed;
  }
  if (ask_again && evicted == Bytes()) return std::nullopt;
  return evicted;
}

}  // namespace tidegate::internal
