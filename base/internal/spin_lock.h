// A lock for sections of a few dozen instructions that make no system or driver call.
//
// Without contention it takes one atomic read-modify-write where std::mutex takes two, which saves
// a third of the cost of an allocation. A waiter spins briefly and then sleeps, so that a preempted
// thread which has the lock gets its core back.

#ifndef TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_
#define TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_

#include <atomic>

#include "absl/base/thread_annotations.h"

namespace tidegate::internal {

// Tells the processor that this thread is spinning.
inline void CpuRelax() { __builtin_ia32_pause(); }

class ABSL_LOCKABLE SpinLock {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      LockContended();
    }
  }
  void Unlock() ABSL_UNLOCK_FUNCTION() { held_.store(false, std::memory_order_release); }

  // Tells the analysis that the lock is held where it cannot see that. It checks nothing.
  void AssertHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  void LockContended();

  std::atomic<bool> held_ = false;
};

// Holds a lock for a scope. It can let go earlier, and take the lock again.
template <typename Lockable>
class ABSL_SCOPED_LOCKABLE LockHolder {
 public:
  explicit LockHolder(Lockable& lock) ABSL_EXCLUSIVE_LOCK_FUNCTION(lock) : lock_(lock) {
    lock_.Lock();
  }
  LockHolder(const LockHolder&) = delete;
  LockHolder& operator=(const LockHolder&) = delete;
  // Unless it is inlined on the exception path too, gcc keeps the holder on the stack, which adds
  // two stores to every allocation.
  [[gnu::always_inline]] ~LockHolder() ABSL_UNLOCK_FUNCTION() {
    if (held_) lock_.Unlock();
  }

  void Unlock() ABSL_UNLOCK_FUNCTION() {
    held_ = false;
    lock_.Unlock();
  }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    lock_.Lock();
    held_ = true;
  }

 private:
  Lockable& lock_;
  bool held_ = true;
};

using SpinLockHolder = LockHolder<SpinLock>;

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_
