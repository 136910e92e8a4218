// A lock for sections of a few dozen instructions that make no system or driver call.
//
// Uncontended it takes one atomic read-modify-write where std::mutex takes two, which is a third
// of the cost of an allocation. A waiter spins briefly and then sleeps, so a holder that was
// preempted gets its core back.

#ifndef TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_
#define TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_

#include <atomic>

namespace tidegate::internal {

// Tells the processor that this thread is spinning.
inline void CpuRelax() { __builtin_ia32_pause(); }

class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]] {
      LockContended();
    }
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  void LockContended();

  std::atomic<bool> held_ = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_SPIN_LOCK_H_
