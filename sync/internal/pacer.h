// Decides how long the default poller may sleep after a round.
//
// For each watched timeline it asks the backend for a wake-up at the event that the oldest waiter
// needs. If the backend refuses, if its wake-up proves early, or if waits are long, a Forecast sets
// the pace. The pacer never decides that anything is complete. Only the polling thread uses it.

#ifndef TIDEGATE_SYNC_INTERNAL_PACER_H_
#define TIDEGATE_SYNC_INTERNAL_PACER_H_

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "tidegate/sync/internal/event_pool.h"
#include "tidegate/sync/internal/forecast.h"
#include "tidegate/sync/internal/timeline_table.h"

namespace tidegate::internal {

class Pacer {
 public:
  // The poller looks this often even when it expects a wake-up, so a lost one costs no more.
  static constexpr absl::Duration kBackstop = absl::Milliseconds(10);

  explicit Pacer(TimelineTable& table) : table_(table) {}

  // Call it after every round, with the time on a monotonic clock.
  void NoteRound(absl::Duration now);
  // Arranges wake-ups, and returns the time until the next round if none comes.
  absl::Duration Plan(std::span<Timeline* const> watched, absl::Duration now);

 private:
  // The wait for one event.
  struct Wait {
    // Holding the event keeps it from being recorded again while the backend watches it.
    std::shared_ptr<const SealedEvent> event;
    absl::Duration start;
    // Whether the wake-up has come. Null if the backend promised none.
    std::shared_ptr<std::atomic<bool>> woken;
  };

  // Returns nothing if the timeline's waiters have no event yet.
  std::optional<absl::Duration> PauseFor(Timeline& timeline, absl::Duration now);
  Wait Begin(std::shared_ptr<const SealedEvent> event, absl::Duration now);

  TimelineTable& table_;
  absl::flat_hash_map<Timeline*, Wait> waits_;
  absl::flat_hash_map<Timeline*, Forecast> forecasts_;
  absl::Duration last_round_;
  // Since when some waiter has had no event, as while a capture prevents the record.
  std::optional<absl::Duration> blocked_since_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_PACER_H_
