// A mutex that clang's thread-safety analysis understands, as in base/internal/mutex.h.
//
// The extension has its own because it is compiled on the user's machine, from this folder and
// tidegate.h alone, where there is no Abseil.

#ifndef TIDEGATE_EMBED_TORCH_MUTEX_H_
#define TIDEGATE_EMBED_TORCH_MUTEX_H_

#include <mutex>

#ifdef __clang__
#define TG_THREAD_ANNOTATION(annotation) __attribute__((annotation))
#else
#define TG_THREAD_ANNOTATION(annotation)
#endif

#define TG_GUARDED_BY(mutex) TG_THREAD_ANNOTATION(guarded_by(mutex))
#define TG_LOCKS_REQUIRED(mutex) TG_THREAD_ANNOTATION(requires_capability(mutex))

namespace tidegate::pytorch {

// Lock it with a MutexLock.
class TG_THREAD_ANNOTATION(capability("mutex")) Mutex {
 private:
  friend class MutexLock;

  std::mutex mutex_;
};

// Holds a mutex for a scope, or until Unlock().
class TG_THREAD_ANNOTATION(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) TG_THREAD_ANNOTATION(acquire_capability(mutex))
      : lock_(mutex.mutex_) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() TG_THREAD_ANNOTATION(release_capability()) = default;

  void Unlock() TG_THREAD_ANNOTATION(release_capability()) { lock_.unlock(); }

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_MUTEX_H_
