#include "tidegate/sync/internal/poller.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/spin_lock.h"

namespace tidegate::internal {
namespace {

using std::chrono::steady_clock;

constexpr Epoch kEveryEpoch{std::numeric_limits<uint64_t>::max()};

// How far to follow callbacks that queue further callbacks.
constexpr int kMostRounds = 100;

// The shortest pause lets releases gather behind one event. The longest bounds their latency.
steady_clock::duration PauseAfter(steady_clock::duration without_progress) {
  return std::clamp<steady_clock::duration>(without_progress / 4, std::chrono::microseconds(100),
                                            std::chrono::microseconds(1600));
}

}  // namespace

Poller::Poller(TimelineTable& table, Polling polling) : table_(table), polling_(polling) {
  if (polling == Polling::kManual) return;
  running_ = true;
  thread_ = std::thread([this] { Loop(); });
  pthread_setname_np(thread_.native_handle(), "tidegate-poller");
}

void Poller::Watch(std::span<Timeline* const> timelines) {
  const std::scoped_lock lock(mu_);
  watched_.insert(watched_.end(), timelines.begin(), timelines.end());
  // The thread checks for work and parks under this lock, so it cannot miss these.
  if (parked_) wake_.notify_one();
}

bool Poller::Round() {
  if (CallbackScope::active()) return false;
  ++table_.counters().poll_rounds;
  std::vector<Timeline*> timelines;
  {
    const std::scoped_lock lock(mu_);
    timelines.swap(watched_);
  }
  // All are refreshed before any is drained, because one event can complete other streams' points.
  for (Timeline* timeline : timelines) timeline->TryRefresh(timeline->waiters().newest());

  Waiters ready;
  std::vector<Timeline*> failed;
  std::erase_if(timelines, [&](Timeline* timeline) {
    if (!timeline->waiters().Take(timeline->completed(), ready)) return true;
    if (!timeline->failed()) return false;
    failed.push_back(timeline);
    return true;
  });
  if (!timelines.empty()) Watch(timelines);

  const bool ran = !ready.batches.empty() || !ready.callbacks.empty() || !failed.empty();
  Run(std::move(ready), absl::OkStatus());
  for (Timeline* timeline : failed) {
    Waiters finished;
    Waiters doomed;
    if (timeline->waiters().Take(timeline->completed(), finished)) {
      timeline->waiters().Take(kEveryEpoch, doomed);
    }
    Run(std::move(finished), absl::OkStatus());
    Run(std::move(doomed), timeline->failure());
  }
  return ran;
}

bool Poller::Drain() {
  for (int round = 0; round < kMostRounds; ++round) {
    if (!Round()) return true;
  }
  return false;
}

void Poller::Run(Waiters waiters, const absl::Status& status) {
  const CallbackScope scope;
  for (std::vector<Release>& batch : waiters.batches) {
    const size_t count = batch.size();
    if (status.ok()) {
      for (Release& release : batch) std::move(release)();
      batch.clear();
      table_.counters().releases_run += count;
    } else {
      Leak(std::move(batch));
      table_.counters().releases_leaked += count;
    }
  }
  for (Callback& callback : waiters.callbacks) std::move(callback)(status);
  waiters.callbacks.clear();  // Their captures' destructors are callbacks too.
}

void Poller::Loop() {
  std::unique_lock lock(mu_);
  steady_clock::time_point last_progress = steady_clock::now();
  while (!stopping_) {
    if (watched_.empty()) {
      parked_ = true;
      wake_.wait(lock, [this] { return stopping_ || !watched_.empty(); });
      parked_ = false;
      last_progress = steady_clock::now();
      continue;
    }
    lock.unlock();
    const bool progressed = Round();
    if (polling_ == Polling::kLowLatency) {
      CpuRelax();
      lock.lock();
      continue;
    }
    const steady_clock::time_point now = steady_clock::now();
    if (progressed) last_progress = now;
    lock.lock();
    // Also before parking: under a flow of releases, waking it each time would cost the callers.
    wake_.wait_for(lock, PauseAfter(now - last_progress), [this] { return stopping_; });
  }
  running_ = false;
  wake_.notify_all();
}

bool Poller::StopThread(absl::Duration timeout) {
  std::unique_lock lock(mu_);
  stopping_ = true;
  wake_.notify_all();
  if (thread_.get_id() == std::this_thread::get_id()) return false;
  // A thread that is merely ending its round is not stuck, however short the timeout.
  const absl::Duration wait = std::clamp(timeout, absl::Milliseconds(250), absl::Hours(24 * 365));
  if (!wake_.wait_for(lock, absl::ToChronoMilliseconds(wait), [this] { return !running_; }))
    return false;
  if (thread_.joinable()) thread_.join();
  return true;
}

void Poller::Abandon(const absl::Status& why) {
  for (int round = 1;; ++round) {
    Waiters left;
    table_.ForEach([&left](Timeline& timeline) { timeline.waiters().Take(kEveryEpoch, left); });
    if (left.batches.empty() && left.callbacks.empty()) return;
    if (round == kMostRounds) {
      Leak(std::move(left));
      return;
    }
    Run(std::move(left), why);
  }
}

}  // namespace tidegate::internal
