// Tells which of the process's forked children are still alive, and keeps them from changing what
// they inherited.
//
// A child inherits the mappings of the store's files, and would see whatever the parent writes to
// them later. The store therefore asks here before it overwrites or frees pages. Forks are numbered
// from 0. A child counts as alive until it and all of its own children have exited or called exec.
//
// fork() concerns the whole process, so this state is the process's too. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_FORKS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_FORKS_H_

#include <cstdint>
#include <memory>
#include <utility>

#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"

namespace tidegate::internal {

// Held across fork(), and for each change to the mappings of homes. One mutex for the process costs
// little, because the kernel lets only one thread change mappings at a time anyway.
inline constinit Mutex fork_mutex;

class ForkListener {
 public:
  // Runs in the parent, just before each fork.
  virtual void BeforeFork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex) = 0;
  // Runs in the child, which then forgets the listener. Only async-signal-safe calls are allowed.
  virtual void InChild() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex) = 0;

 protected:
  ~ForkListener() = default;
};

// Forks are counted only while there is a listener.
void AddForkListener(ForkListener& listener) ABSL_LOCKS_EXCLUDED(fork_mutex);
void RemoveForkListener(ForkListener& listener) ABSL_LOCKS_EXCLUDED(fork_mutex);

// The number that the next fork will get.
uint64_t NextFork() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);
// Whether the child of a fork from `first` to just before `end` may be alive. It makes one system
// call, or none if there is no such fork.
bool AnyChildAlive(uint64_t first, uint64_t end) ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex);

// Shares an object whose destructor must run neither in a forked child nor during exit, because it
// takes locks, calls a driver or changes a file that the parent uses. The object is leaked there.
template <typename T>
std::shared_ptr<T> ShareInThisProcess(std::unique_ptr<T> object) {
  return std::shared_ptr<T>(object.release(), [process = ProcessStamp()](T* last) {
    std::unique_ptr<T> owned(last);
    if (!process.valid()) Leak(std::move(owned));
  });
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_FORKS_H_
