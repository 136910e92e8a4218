#include "tidegate/offload/internal/host/forks.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"

// How a child's life is followed: before fork number N, the parent opens an empty memfd anew, takes
// an open file description lock on byte N, maps the file and closes the descriptor. That mapping,
// the token, is then all that keeps the lock. The child inherits the token and the parent unmaps
// its own, so the lock goes exactly when the child's address space does. Unlike a pipe, this needs
// no descriptor for each child, and works for a child that closes all of its descriptors.

namespace tidegate::internal {
namespace {

struct Forks {
  std::vector<ForkListener*> listeners;
  uint64_t next = 0;
  // A fork below this number may have got no token, so its child counts as alive for ever.
  uint64_t followed_from = 0;
  int lock_file = -1;
  void* token = MAP_FAILED;
};

Forks& State() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex) {
  static absl::NoDestructor<Forks> forks;
  return *forks;
}

struct flock LockOn(uint64_t first, uint64_t end) {
  return {.l_type = F_WRLCK,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(first),
          .l_len = static_cast<off_t>(end - first)};
}

void* NewToken(Forks& forks) {
  if (forks.lock_file < 0) forks.lock_file = memfd_create("tidegate-forks", MFD_CLOEXEC);
  const int descriptor =
      open(absl::StrCat("/proc/self/fd/", forks.lock_file).c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return MAP_FAILED;
  struct flock lock = LockOn(forks.next, forks.next + 1);
  void* const token = fcntl(descriptor, F_OFD_SETLK, &lock) == 0
                          ? mmap(nullptr, 1, PROT_NONE, MAP_SHARED, descriptor, 0)
                          : MAP_FAILED;
  close(descriptor);
  return token;
}

void BeforeFork() ABSL_EXCLUSIVE_LOCK_FUNCTION(fork_mutex) {
  fork_mutex.Lock();
  Forks& forks = State();
  if (forks.listeners.empty()) return;
  for (ForkListener* listener : forks.listeners) listener->BeforeFork();
  forks.token = NewToken(forks);
  ++forks.next;
  if (forks.token == MAP_FAILED) forks.followed_from = forks.next;
}

void InParent() ABSL_UNLOCK_FUNCTION(fork_mutex) {
  void* const token = std::exchange(State().token, MAP_FAILED);
  if (token != MAP_FAILED) munmap(token, 1);
  fork_mutex.Unlock();
}

void InChild() ABSL_UNLOCK_FUNCTION(fork_mutex) {
  Forks& forks = State();
  for (ForkListener* listener : forks.listeners) listener->InChild();
  forks.listeners.clear();
  // The token stays mapped. The child follows its own children in a file of its own.
  forks.token = MAP_FAILED;
  if (forks.lock_file >= 0) close(std::exchange(forks.lock_file, -1));
  fork_mutex.Unlock();
}

}  // namespace

void AddForkListener(ForkListener& listener) {
  [[maybe_unused]] static const int kInstalled = pthread_atfork(BeforeFork, InParent, InChild);
  const MutexLock lock(fork_mutex);
  State().listeners.push_back(&listener);
}

void RemoveForkListener(ForkListener& listener) {
  const MutexLock lock(fork_mutex);
  Forks& forks = State();
  std::erase(forks.listeners, &listener);
  // With no listener, nothing is left that an earlier child could see.
  if (forks.listeners.empty() && forks.lock_file >= 0) close(std::exchange(forks.lock_file, -1));
}

uint64_t NextFork() { return State().next; }

bool AnyChildAlive(uint64_t first, uint64_t end) {
  if (first >= end) return false;
  const Forks& forks = State();
  struct flock lock = LockOn(first, end);
  return first < forks.followed_from || fcntl(forks.lock_file, F_OFD_GETLK, &lock) != 0 ||
         lock.l_type != F_UNLCK;
}

}  // namespace tidegate::internal
