#include "tidegate/base/internal/process.h"

#include <pthread.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {

class ProcessHooks {
 public:
  static ProcessHooks& Get() {
    static absl::NoDestructor<ProcessHooks> hooks;
    return *hooks;
  }

  ProcessHooks() {
    pthread_atfork(BeforeFork, InParent, InChild);
    std::atexit(AtExit);
  }

  static void AtExit() {
    ProcessHooks& hooks = Get();
    const MutexLock stay(hooks.leaving_mu_);
    MutexLock lock(hooks.mu_);
    hooks.exiting_ = true;
    hooks.Expire();
    const std::vector<ProcessWatcher*> watchers = std::exchange(hooks.watchers_, {});
    lock.Unlock();  // OnExit() may wait for a thread that is adding a watcher.
    for (ProcessWatcher* watcher : watchers) watcher->OnExit();
  }

  void Add(ProcessWatcher& watcher) {
    const MutexLock lock(mu_);
    watchers_.push_back(&watcher);
  }

  void Remove(ProcessWatcher& watcher) {
    const MutexLock stay(leaving_mu_);
    const MutexLock lock(mu_);
    std::erase(watchers_, &watcher);
  }

  bool exiting() const { return exiting_; }

 private:
  // Both locks are held across fork(). The analysis is off for these three, because it cannot
  // follow a lock from one of libc's callbacks to the next.
  static void BeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    Get().leaving_mu_.Lock();
    Get().mu_.Lock();
  }

  static void InParent() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    Get().mu_.Unlock();
    Get().leaving_mu_.Unlock();
  }

  static void InChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    Get().Expire();
    Get().watchers_.clear();
    InParent();
  }

  void Expire() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_) {
    ++ProcessStamp::current_generation_;
    for (ProcessWatcher* watcher : watchers_) watcher->OnExpiry();
  }

  // Keeps a watcher from being removed, and so destroyed, while OnExit() runs. Taken before mu_.
  Mutex leaving_mu_;
  Mutex mu_;
  std::vector<ProcessWatcher*> watchers_ ABSL_GUARDED_BY(mu_);
  std::atomic<bool> exiting_ = false;
};

ProcessStamp::ProcessStamp() : generation_(current_generation_.load()) { ProcessHooks::Get(); }

absl::Status ProcessStamp::Expired() {
  if (ProcessHooks::Get().exiting()) return absl::AbortedError("the process is exiting");
  return absl::FailedPreconditionError(
      "this was inherited through fork(), which streams and their memory do not survive. Start the "
      "child with exec, or open the device after the fork.");
}

void Watch(ProcessWatcher& watcher) { ProcessHooks::Get().Add(watcher); }

void Unwatch(ProcessWatcher& watcher) { ProcessHooks::Get().Remove(watcher); }

void ExpireBeforeEarlierExitHandlers() { std::atexit(ProcessHooks::AtExit); }

}  // namespace tidegate::internal
