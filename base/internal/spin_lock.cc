#include "tidegate/base/internal/spin_lock.h"

#include <chrono>
#include <thread>

namespace tidegate::internal {

void SpinLock::LockContended() {
  constexpr int kSpins = 200;
  while (true) {
    for (int spin = 0; spin < kSpins; ++spin) {
      if (!held_.load(std::memory_order_relaxed) &&
          !held_.exchange(true, std::memory_order_acquire)) {
        return;
      }
      CpuRelax();
    }
    std::this_thread::sleep_for(std::chrono::microseconds(10));
  }
}

}  // namespace tidegate::internal
