#include "tidegate/sync/internal/pacer.h"

#include <algorithm>
#include <utility>

namespace tidegate::internal {

void Pacer::NoteRound(absl::Duration now) {
  absl::erase_if(waits_, [&](const auto& entry) {
    const auto& [timeline, wait] = entry;
    if (wait.event->point.epoch() > timeline->completed()) return timeline->failed();
    // The event completed between the last two rounds. Taking the middle lets a forecast that was
    // too late move earlier.
    forecasts_[timeline].Add((last_round_ + now) / 2 - wait.start);
    return true;
  });
  last_round_ = now;
}

absl::Duration Pacer::Plan(std::span<Timeline* const> watched, absl::Duration now) {
  absl::Duration pause = kBackstop;
  bool blocked = false;
  for (Timeline* timeline : watched) {
    const std::optional<absl::Duration> own = PauseFor(*timeline, now);
    if (own) pause = std::min(pause, *own);
    blocked |= !own;
  }
  if (!blocked) {
    blocked_since_.reset();
    return pause;
  }
  if (!blocked_since_) blocked_since_ = now;
  return std::min(pause, BackoffAfter(now - *blocked_since_));
}

std::optional<absl::Duration> Pacer::PauseFor(Timeline& timeline, absl::Duration now) {
  // Host work has no events. Its timeline nudges the poller when some finishes.
  if (timeline.unfinished_state() != PointState::kQueued) return kBackstop;
  std::shared_ptr<const SealedEvent> event = timeline.TryFindAwaitedEvent();
  if (event == nullptr) return std::nullopt;
  Wait& wait = waits_[&timeline];
  const bool is_new = wait.event != event;
  if (is_new) wait = Begin(std::move(event), now);
  const Forecast& forecast = forecasts_[&timeline];
  const absl::Duration predicted = forecast.PauseAfter(now - wait.start);
  if (wait.woken == nullptr) return predicted;
  // If a new wait's wake-up has come already, it has rung the alarm.
  if (is_new || !*wait.woken) {
    // A core that has been idle for long is slow to wake. A long wait can afford the forecast's
    // polls, which keep the core out of its deepest sleep when the wake-up is likely.
    return forecast.longest() >= kBackstop ? predicted : kBackstop;
  }
  // The wake-up was early, or another thread's lock kept the round from asking. Asking for a second
  // wake-up could spin, so the rest of this wait is polled.
  wait.woken = nullptr;
  return std::min(predicted, kBatchingPause);
}

Pacer::Wait Pacer::Begin(std::shared_ptr<const SealedEvent> event, absl::Duration now) {
  auto woken = std::make_shared<std::atomic<bool>>(false);
  const bool promised =
      table_.backend().WakeOnCompletion(event->handle, [woken, alarm = table_.alarm()] {
        *woken = true;
        alarm->Ring();
      });
  return {.event = std::move(event), .start = now, .woken = promised ? std::move(woken) : nullptr};
}

}  // namespace tidegate::internal
