#include "tidegate/base/internal/process.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"

namespace tidegate::internal {

class ProcessHooks {
 public:
  static ProcessHooks& Get() {
    static absl::NoDestructor<ProcessHooks> hooks;
    return *hooks;
  }

  ProcessHooks() {
    pthread_atfork([] { Get().Lock(); }, [] { Get().Unlock(); }, [] { Get().InChild(); });
    std::atexit(AtExit);
  }

  static void AtExit() {
    ProcessHooks& hooks = Get();
    const std::scoped_lock stay(hooks.leaving_mu_);
    std::unique_lock lock(hooks.mu_);
    hooks.exiting_ = true;
    hooks.Expire();
    const std::vector<ProcessWatcher*> watchers = std::exchange(hooks.watchers_, {});
    lock.unlock();  // The threads that they wait for may be adding watchers.
    for (ProcessWatcher* watcher : watchers) watcher->OnExit();
  }

  void Add(ProcessWatcher& watcher) {
    const std::scoped_lock lock(mu_);
    watchers_.push_back(&watcher);
  }

  void Remove(ProcessWatcher& watcher) {
    Lock();
    std::erase(watchers_, &watcher);
    Unlock();
  }

  bool exiting() const { return exiting_; }

 private:
  void Lock() {
    leaving_mu_.lock();
    mu_.lock();
  }

  void Unlock() {
    mu_.unlock();
    leaving_mu_.unlock();
  }

  void InChild() {
    Expire();
    watchers_.clear();
    Unlock();
  }

  void Expire() {
    ++ProcessStamp::current_era_;
    for (ProcessWatcher* watcher : watchers_) watcher->OnExpiry();
  }

  // Held to remove a watcher, and while they are told of the exit. Taken before mu_.
  std::mutex leaving_mu_;
  std::mutex mu_;
  std::vector<ProcessWatcher*> watchers_;  // Guarded by mu_.
  std::atomic<bool> exiting_ = false;
};

ProcessStamp::ProcessStamp() : era_(current_era_.load()) { ProcessHooks::Get(); }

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
