#include "tidegate/memory/internal/budget_state.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

// A place in the queue, for as long as it lives.
class BudgetState::Waiter {
 public:
  explicit Waiter(BudgetState& ledger) : ledger_(ledger) {
    const std::scoped_lock lock(ledger_.mu_);
    place_ = ledger_.queue_.insert(ledger_.queue_.end(), this);
    ledger_.has_waiters_ = true;
  }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() {
    {
      const std::scoped_lock lock(ledger_.mu_);
      ledger_.queue_.erase(place_);
      ledger_.has_waiters_ = !ledger_.queue_.empty();
    }
    ledger_.bell_.Ring();
  }

  bool has_come() const {
    const std::scoped_lock lock(ledger_.mu_);
    return ledger_.queue_.front() == this;
  }

 private:
  BudgetState& ledger_;
  std::list<const Waiter*>::iterator place_;
};

Bytes BudgetState::used() const {
  const std::scoped_lock lock(mu_);
  return used_;
}

Bytes BudgetState::peak() const {
  const std::scoped_lock lock(mu_);
  return peak_;
}

Bytes BudgetState::headroom() const {
  const std::scoped_lock lock(mu_);
  return limit() - used_;
}

bool BudgetState::TryCharge(Bytes size) {
  const std::scoped_lock lock(mu_);
  if (size > limit() - used_) return false;
  used_ += size;
  peak_ = std::max(peak_, used_);
  return true;
}

void BudgetState::Credit(Bytes size) {
  const std::scoped_lock lock(mu_);
  used_ -= size;
}

absl::Status BudgetState::SetLimit(Bytes limit, absl::Duration timeout) {
  const auto attempt = [&]() -> absl::StatusOr<std::optional<Shortfall>> {
    const std::scoped_lock lock(mu_);
    if (used_ > limit) return Shortfall{used_ - limit, used_ - limit};
    limit_ = limit;
    return std::nullopt;
  };
  // Raising it must not queue behind the requests that it would let through.
  if (!attempt()->has_value()) {
    bell_.Ring();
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
  Backoff patience(clock_, bell_, request.timeout);
  if (!may_queue) return MakeRoom(request, patience);
  const Waiter turn(*this);
  while (!turn.has_come()) {
    if (!patience.Pause()) return TimedOut(request);
  }
  return MakeRoom(request, patience);
}

absl::Status BudgetState::MakeRoom(const Request& request, Backoff& patience) {
  // Nobody can evict more than there is, so this ends the loop even if an evictor overstates.
  Bytes evictable = CallbackScope::active() ? Bytes() : used();
  while (true) {
    const Bytes used_before = used();
    TG_ASSIGN_OR_RETURN(const std::optional<Shortfall> shortfall, request.attempt());
    if (!shortfall) return absl::OkStatus();

    Bytes released;
    Bytes coming;
    for (const std::shared_ptr<BudgetClient>& holder : Holders(request.requester)) {
      if (released >= shortfall->now) break;
      TG_ASSIGN_OR_RETURN(const Bytes shrunk, holder->Shrink(shortfall->now - released));
      released += shrunk;
      coming += holder->Releasable();
    }
    if (released > Bytes()) continue;
    // Memory that another thread gave back since the attempt is in neither sum.
    if (used() < used_before) continue;

    if (coming < shortfall->eventually) {
      const Bytes evicted = evictable > Bytes() ? Evict(shortfall->eventually - coming) : Bytes();
      if (evicted == Bytes()) return absl::ResourceExhaustedError(Explain(request.describe()));
      evictable -= std::min(evictable, evicted);
    } else if (CallbackScope::active()) {
      return absl::FailedPreconditionError(
          Explain(request.describe() + " without waiting, which a callback or evictor may not do"));
    } else if (!patience.Pause()) {
      return TimedOut(request);
    }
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
  for (const std::shared_ptr<BudgetClient>& holder : Holders(nullptr)) holder->AddUsage(usage);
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

void BudgetState::AddHolder(std::weak_ptr<BudgetClient> holder) {
  const std::scoped_lock lock(mu_);
  std::erase_if(holders_, [](const std::weak_ptr<BudgetClient>& held) { return held.expired(); });
  holders_.push_back(std::move(holder));
}

std::vector<std::shared_ptr<BudgetClient>> BudgetState::Holders(const BudgetClient* except) {
  std::vector<std::shared_ptr<BudgetClient>> holders;
  const std::scoped_lock lock(mu_);
  for (const std::weak_ptr<BudgetClient>& weak : holders_) {
    std::shared_ptr<BudgetClient> holder = weak.lock();
    if (holder != nullptr && holder.get() != except) holders.push_back(std::move(holder));
  }
  return holders;
}

Budget::EvictorId BudgetState::AddEvictor(Budget::Evictor evictor) {
  auto slot = std::make_shared<EvictorSlot>();
  slot->evict = std::move(evictor);
  const std::scoped_lock lock(mu_);
  const Budget::EvictorId id{++evictors_added_};
  if (slot->evict) evictors_[id] = std::move(slot);
  return id;
}

void BudgetState::RemoveEvictor(Budget::EvictorId id) {
  std::unique_lock lock(mu_);
  const auto entry = evictors_.extract(id);
  lock.unlock();
  if (!entry) return;
  const std::scoped_lock running(entry.mapped()->running);
  entry.mapped()->removed = true;
}

Bytes BudgetState::Evict(Bytes wanted) {
  std::unique_lock lock(mu_);
  const auto evictors = evictors_;
  lock.unlock();
  const CallbackScope scope;
  Bytes evicted;
  for (const auto& [id, slot] : evictors) {
    const std::scoped_lock running(slot->running);
    if (evicted < wanted && !slot->removed) evicted += slot->evict(wanted - evicted);
  }
  return evicted;
}

}  // namespace tidegate::internal
