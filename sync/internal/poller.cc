#include "tidegate/sync/internal/poller.h"

#include <algorithm>
#include <utility>

#include "tidegate/base/clock.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/spin_lock.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/sync/internal/pacer.h"

namespace tidegate::internal {
namespace {

// Callbacks may queue further callbacks. This limits how many such rounds are run.
constexpr int kMostRounds = 100;

// Rounds that are further apart than this are no steady flow, and a caller can afford to wake the
// thread for each.
constexpr absl::Duration kQuietTime = absl::Microseconds(400);

}  // namespace

Poller::Poller(TimelineTable& table, Polling polling) : table_(table), polling_(polling) {
  if (polling == Polling::kManual) return;
  const MutexLock lock(mu_);
  absl::StatusOr<std::thread> thread = StartThread("tidegate-poller", [this] {
    Loop();
    const MutexLock ending(mu_);
    running_ = false;
    stopped_.notify_all();
  });
  start_status_ = thread.status();
  running_ = thread.ok();
  if (running_) thread_ = *std::move(thread);
}

void Poller::Announce(Timeline& timeline, WaiterQueue::Attention was) {
  if (was == WaiterQueue::Attention::kUnwatched) {
    const MutexLock lock(mu_);
    watched_.push_back(&timeline);
  }
  table_.alarm()->Nudge();
}

bool Poller::Round(bool on_thread) {
  if (CallbackScope::active()) return false;
  ++table_.counters().poll_rounds;
  std::vector<Timeline*> timelines;
  {
    const MutexLock lock(mu_);
    timelines.swap(watched_);
  }
  // All are refreshed before any is drained, because one event can complete other streams' points.
  for (Timeline* timeline : timelines) {
    if (on_thread && polling_ == Polling::kDefault) timeline->waiters().MarkSeen();
    timeline->TryRefresh(timeline->waiters().newest());
  }

  Waiters ready;
  std::vector<Timeline*> failed;
  std::erase_if(timelines, [&](Timeline* timeline) {
    if (!timeline->waiters().Take(timeline->completed(), ready)) return true;
    if (!timeline->failed()) return false;
    failed.push_back(timeline);
    return true;
  });
  if (!timelines.empty()) {
    MutexLock lock(mu_);
    watched_.insert(watched_.end(), timelines.begin(), timelines.end());
    lock.Unlock();
    // The thread may have planned its sleep while these were out of the list.
    if (!on_thread) table_.alarm()->Nudge();
  }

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
  Alarm& alarm = *table_.alarm();
  Pacer pacer(table_);
  std::vector<Timeline*> watched;
  bool nudged = false;
  absl::Duration last_round;
  while (true) {
    const bool nudged_before = std::exchange(nudged, alarm.Reset());
    MutexLock lock(mu_);
    if (stopping_) return;
    const bool idle = watched_.empty();
    lock.Unlock();
    if (idle) {
      pacer.NoteRound(Clock::Monotonic().Now());  // Another thread's round may have ended a wait.
      alarm.Doze(absl::InfiniteDuration());
      continue;
    }
    Round(/*on_thread=*/true);
    if (polling_ == Polling::kLowLatency) {
      CpuRelax();
      continue;
    }
    const absl::Duration now = Clock::Monotonic().Now();
    pacer.NoteRound(now);
    lock.Lock();
    watched = watched_;
    lock.Unlock();
    const bool recent = now - std::exchange(last_round, now) < kQuietTime;
    // While releases flow in, the thread polls at a fixed pace and ignores nudges, even if nothing
    // is left to poll. Otherwise each release would pay for waking it.
    if (recent && (watched.empty() || (nudged && nudged_before))) {
      alarm.Sleep(kBatchingPause);
    } else if (!watched.empty()) {
      alarm.Doze(pacer.Plan(watched, now));
    }
  }
}

bool Poller::StopThread(absl::Duration timeout) {
  const MutexLock lock(mu_);
  stopping_ = true;
  table_.alarm()->Ring();
  if (thread_.get_id() == std::this_thread::get_id()) return false;
  // Wait a little even for a zero timeout, so that a thread which is only finishing its round is
  // not taken for stuck.
  const absl::Duration wait = std::clamp(timeout, absl::Milliseconds(250), absl::Hours(24 * 365));
  if (!mu_.AwaitFor(stopped_, wait,
                    [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) { return !running_; }))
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
