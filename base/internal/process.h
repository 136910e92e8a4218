// The two ways in which an object can outlive its process: fork() and exit().
//
// In the child of a fork its threads are gone and its locks may be held for ever. During exit the
// driver and the program's globals may be gone. Either way it must take no lock, call nothing, and
// be leaked rather than destroyed. Thread-safe.

#ifndef TIDEGATE_BASE_INTERNAL_PROCESS_H_
#define TIDEGATE_BASE_INTERNAL_PROCESS_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace tidegate::internal {

// Remembers the process in which it was made. Asking takes no lock.
class ProcessStamp {
 public:
  ProcessStamp();

  bool valid() const { return era_ == current_era_.load(std::memory_order_relaxed); }
  // kFailedPrecondition after a fork, and kAborted during exit.
  absl::Status Check() const { return valid() ? absl::OkStatus() : Expired(); }

 private:
  friend class ProcessHooks;

  static absl::Status Expired();

  static inline std::atomic<uint64_t> current_era_ = 0;
  uint64_t era_;
};

// What has threads, or fast paths that read no stamp.
class ProcessWatcher {
 public:
  // Stamps have just expired. It must take no lock and allocate nothing.
  virtual void OnExpiry() = 0;
  // Follows OnExpiry() during exit, before the exit handlers that were registered earlier.
  virtual void OnExit() = 0;

 protected:
  ~ProcessWatcher() = default;
};

// The watcher is called at most once, and not after Unwatch() returns.
void Watch(ProcessWatcher& watcher);
void Unwatch(ProcessWatcher& watcher);

// Exit handlers run newest first. Call this once after starting a driver, so that the watchers stop
// before the driver does.
void ExpireBeforeEarlierExitHandlers();

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_PROCESS_H_
