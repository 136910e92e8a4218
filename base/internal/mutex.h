// A mutex that clang's thread-safety analysis understands.
//
// Mark what it guards with ABSL_GUARDED_BY, and functions that need it with
// ABSL_EXCLUSIVE_LOCKS_REQUIRED; `./dev lint` then checks every use. It wraps std::mutex because
// the prebuilt absl::Mutex gives false reports under ThreadSanitizer.

#ifndef TIDEGATE_BASE_INTERNAL_MUTEX_H_
#define TIDEGATE_BASE_INTERNAL_MUTEX_H_

#include <condition_variable>
#include <mutex>

#include "absl/base/thread_annotations.h"
#include "absl/time/time.h"
#include "tidegate/base/clock.h"

namespace tidegate::internal {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  [[nodiscard]] bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }

  // Tells the analysis that the mutex is held where it cannot see that, as inside a lambda.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

  // Both release the mutex until `signal` is notified, and may return early.
  void Wait(std::condition_variable& signal) ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    std::unique_lock lock(mutex_, std::adopt_lock);
    signal.wait(lock);
    lock.release();
  }
  void WaitFor(std::condition_variable& signal, Clock& clock, absl::Duration timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    std::unique_lock lock(mutex_, std::adopt_lock);
    clock.WaitFor(signal, lock, timeout);
    lock.release();
  }

  // Waits on `signal` until `done()` is true or `timeout` has passed, and returns `done()`. It
  // calls `done` with the mutex held, so annotate a lambda with ABSL_EXCLUSIVE_LOCKS_REQUIRED.
  template <typename Predicate>
  bool AwaitFor(std::condition_variable& signal, absl::Duration timeout, Predicate done)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(this) {
    std::unique_lock lock(mutex_, std::adopt_lock);
    const bool result = signal.wait_for(lock, absl::ToChronoNanoseconds(timeout), done);
    lock.release();
    return result;
  }

 private:
  std::mutex mutex_;
};

// Holds a mutex for a scope. It can let go earlier, and take the mutex again.
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  // Takes over a mutex that TryLock() has locked.
  MutexLock(Mutex& mutex, std::adopt_lock_t) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) : mutex_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {
    if (held_) mutex_.Unlock();
  }

  void Unlock() ABSL_UNLOCK_FUNCTION() {
    held_ = false;
    mutex_.Unlock();
  }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    mutex_.Lock();
    held_ = true;
  }

 private:
  Mutex& mutex_;
  bool held_ = true;
};

// Runs `function` with a mutex released that the caller holds, and returns the function's result.
// Whatever the mutex guards may have changed by then.
template <typename Function>
auto Unlocked(Mutex& mutex, Function function)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) ABSL_NO_THREAD_SAFETY_ANALYSIS {
  // The analysis cannot follow a lock that a destructor takes again.
  struct Relock {
    ~Relock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Lock(); }
    Mutex& mutex;
  };
  mutex.Unlock();
  const Relock relock{mutex};
  return function();
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_MUTEX_H_
