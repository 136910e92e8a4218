#include "tidegate/sync/internal/poller.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/base/internal/thread.h"

namespace tidegate::internal {
namespace {

using std::chrono::steady_clock;

constexpr Epoch kEveryEpoch{std::numeric_limits<uint64_t>::max()};

// Callbacks may queue further callbacks. This limits how many such rounds are run.
constexpr int kMostRounds = 100;

// Returns how long to sleep between rounds. The minimum lets many releases share one event, and the
// maximum bounds their latency.
steady_clock::duration PauseAfter(steady_clock::duration without_progress) {
  return std::clamp<steady_clock::duration>(without_progress / 4, std::chrono::microseconds(100),
                                            std::chrono::microseconds(1600));
}

}  // namespace

Poller::Poller(TimelineTable& table, Polling polling) : table_(table), polling_(polling) {
  if (polling == Polling::kManual) return;
  const MutexLock lock(mu_);
  absl::StatusOr<std::thread> thread = StartThread("tidegate-poller", [this] { Loop(); });
  start_status_ = thread.status();
  running_ = thread.ok();
  if (running_) thread_ = *std::move(thread);
}

void Poller::Watch(std::span<Timeline* const> timelines) {
  const MutexLock lock(mu_);
  watched_.insert(watched_.end(), timelines.begin(), timelines.end());
  // The thread checks for work and parks under this lock, so it cannot miss these timelines.
  if (parked_) wake_.notify_one();
}

bool Poller::Round() {
  if (CallbackScope::active()) return false;
  ++table_.counters().poll_rounds;
  std::vector<Timeline*> timelines;
  {
    const MutexLock lock(mu_);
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
  MutexLock lock(mu_);
  steady_clock::time_point last_progress = steady_clock::now();
  while (!stopping_) {
    if (watched_.empty()) {
      parked_ = true;
      while (!stopping_ && watched_.empty()) mu_.Wait(wake_);
      parked_ = false;
      last_progress = steady_clock::now();
      continue;
    }
    lock.Unlock();
    const bool progressed = Round();
    if (polling_ == Polling::kLowLatency) {
      CpuRelax();
      lock.Lock();
      continue;
    }
    const steady_clock::time_point now = steady_clock::now();
    if (progressed) last_progress = now;
    lock.Lock();
    // The thread sleeps even if nothing is left to poll. If it parked at once, a steady flow of
    // releases would pay for waking it each time.
    mu_.AwaitFor(wake_, absl::FromChrono(PauseAfter(now - last_progress)),
                 [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return stopping_; });
  }
  running_ = false;
  wake_.notify_all();
}

bool Poller::StopThread(absl::Duration timeout) {
  const MutexLock lock(mu_);
  stopping_ = true;
  wake_.notify_all();
  if (thread_.get_id() == std::this_thread::get_id()) return false;
  // Wait a little even for a zero timeout, so that a thread which is only finishing its round is
  // not taken for stuck.
  const absl::Duration wait = std::clamp(timeout, absl::Milliseconds(250), absl::Hours(24 * 365));
  if (!mu_.AwaitFor(wake_, wait, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return !running_; }))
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
