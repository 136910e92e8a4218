// The lock of a total. It is reentrant, because dropping a storage under it calls the allocator.
// Nobody waits for it with the GIL, since its holder may need that.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_LOCK_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_LOCK_H_

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "tidegate/torch/python.h"

namespace tidegate::pytorch::total {

class Lock {
 public:
  void lock() {
    if (holder_.load(std::memory_order_relaxed) != std::this_thread::get_id()) {
      // Taking the GIL back with the mutex held could deadlock, so the slow path only waits.
      while (!mutex_.try_lock()) {
        const WithoutTheGil released;
        const std::scoped_lock until_free(mutex_);
      }
      holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
    }
    ++depth_;
  }

  void unlock() {
    if (--depth_ > 0) return;
    holder_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  // Lets other threads in while `wait` runs, so anything may have changed afterwards.
  // REQUIRES: the calling thread holds the lock.
  template <typename Wait>
  auto ReleasedFor(Wait wait) {
    const int depth = std::exchange(depth_, 1);
    unlock();
    const auto take_again = c10::make_scope_exit([=, this] {
      lock();
      depth_ = depth;
    });
    return wait();
  }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> holder_;
  int depth_ = 0;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_LOCK_H_
