// The settings and counters of a SyncManager. They are plain values.

#ifndef TIDEGATE_SYNC_OPTIONS_H_
#define TIDEGATE_SYNC_OPTIONS_H_

#include <cstdint>

#include "absl/time/time.h"
#include "tidegate/base/clock.h"
#include "tidegate/base/warning.h"

namespace tidegate {

// Which thread notices completed work and runs callbacks. A polling thread sleeps without waking
// while nothing is pending.
enum class Polling : uint8_t {
  // A thread that sleeps until the backend says that awaited work is complete. If the backend
  // cannot, or if waits last 10 ms or more, it also polls around the time that it predicts from the
  // stream's last waits.
  kDefault,
  // A thread that spins, and so takes a core while anything is pending.
  kLowLatency,
  // No thread. The program calls SyncManager::Poll().
  kManual,
};

struct SyncOptions {
  Polling polling = Polling::kDefault;
  // How long the destructor waits for work in flight.
  absl::Duration shutdown_timeout = absl::Seconds(30);
  // Times the calls that block. Not owned; it must outlive the manager.
  Clock* clock = &Clock::Monotonic();
  WarningSink warn = WarnOnStandardError;
};

// How a stream that someone else created is tracked.
enum class Import : uint8_t {
  // Marks are free, and any thread may record on the stream later. Its owner promises to call
  // SyncManager::Retire() before destroying it.
  kLazy,
  // Every mark records an event at once, so the stream is touched only by calls that name it.
  kEager,
};

// What the SyncManager knows of a point's work, without asking the driver.
enum class PointState : uint8_t {
  kComplete,
  // Unfinished work on a stream, which other streams can wait for.
  kQueued,
  // Unfinished work on a host timeline, which only the host can wait for.
  kOnHost,
  // Captured work, which completes only after its GraphCapture is gone.
  kInGraph,
  // The stream has failed, so the work will never be known to be complete.
  kFailed,
  kNeverIssued,
};

struct SyncStats {
  uint64_t events_recorded = 0;
  uint64_t queries = 0;
  uint64_t waits_issued = 0;
  // Counted without a lock, so it can miss waits that threads make at once on one stream.
  uint64_t waits_skipped = 0;
  uint64_t releases_pending = 0;
  // Releases that will never run, because the stream that they waited for failed.
  uint64_t releases_leaked = 0;
  uint64_t poll_rounds = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_OPTIONS_H_
