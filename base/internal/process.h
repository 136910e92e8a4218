// The two ways in which an object can outlive its process: fork() and exit().
//
// In the child of a fork, the object's threads are gone and its locks may be held for ever. During
// exit, the driver and the program's globals may be gone. In both cases the object must take no
// lock, call nothing, and be leaked rather than destroyed. Thread-safe.

#ifndef TIDEGATE_BASE_INTERNAL_PROCESS_H_
#define TIDEGATE_BASE_INTERNAL_PROCESS_H_

#include <atomic>
#include <cstdint>

#include "absl/status/status.h"

namespace tidegate::internal {

// Tells an object whether it is still in the process that made it, and that process is not exiting.
// The check is one atomic load.
class ProcessStamp {
 public:
  ProcessStamp();

  bool valid() const { return generation_ == current_generation_.load(std::memory_order_relaxed); }
  // Returns kFailedPrecondition after a fork, and kAborted during exit.
  absl::Status Check() const { return valid() ? absl::OkStatus() : Expired(); }

 private:
  friend class ProcessHooks;

  static absl::Status Expired();

  static inline std::atomic<uint64_t> current_generation_ = 0;
  uint64_t generation_;
};

// An object that must be told of a fork or of exit, because it has threads to stop or fast paths
// that do not check a ProcessStamp.
class ProcessWatcher {
 public:
  // Called just after every ProcessStamp has become invalid. It must take no lock and allocate
  // nothing.
  virtual void OnExpiry() = 0;
  // Called after OnExpiry() during exit, before the exit handlers that were registered earlier.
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
