#include "tidegate/io/held_files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/base/no_destructor.h"
#include "tidegate/base/internal/mutex.h"

namespace tidegate::internal {
namespace {

constinit Mutex mutex;
// Closing a file takes no lock, so a holder may let go anywhere.
constinit std::atomic<size_t> open_descriptors = 0;

// Returns a copy of the descriptor, or -1.
int Duplicate(int descriptor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return -1;
  if (open_descriptors < limit.rlim_cur / 4) return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  // The limit is checked only when a descriptor is made, so one above it stays valid.
  const rlimit raised = {limit.rlim_max, limit.rlim_max};
  if (limit.rlim_cur == limit.rlim_max || setrlimit(RLIMIT_NOFILE, &raised) != 0) return -1;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, static_cast<int>(limit.rlim_cur));
  setrlimit(RLIMIT_NOFILE, &limit);
  return copy;
}

class OwnedDescriptor {
 public:
  explicit OwnedDescriptor(int number) : number_(number) { ++open_descriptors; }
  OwnedDescriptor(const OwnedDescriptor&) = delete;
  OwnedDescriptor& operator=(const OwnedDescriptor&) = delete;
  ~OwnedDescriptor() {
    close(number_);
    --open_descriptors;
  }

  const int& number() const { return number_; }

 private:
  const int number_;
};

class HeldFiles {
 public:
  HeldFiles() { pthread_atfork(Lock, Unlock, Unlock); }

  std::shared_ptr<const FileInfo> Hold(const File& file) {
    FileInfo info = file.info();
    const MutexLock lock(mutex);
    if (files_.size() >= sweep_at_) {
      std::erase_if(files_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = std::max(kFirstSweep, 2 * files_.size());
    }
    std::weak_ptr<const FileInfo>& entry =
        files_[{info.device, info.inode, info.modified_ns, info.size, info.path}];
    if (std::shared_ptr<const FileInfo> held = entry.lock()) return held;
    if (const int copy = Duplicate(file.descriptor()); copy >= 0) {
      const auto owned = std::make_shared<const OwnedDescriptor>(copy);
      info.descriptor = {owned, &owned->number()};
    }
    auto held = std::make_shared<const FileInfo>(std::move(info));
    entry = held;
    return held;
  }

 private:
  using Version = std::tuple<uint64_t, uint64_t, int64_t, Bytes, std::string>;
  static constexpr size_t kFirstSweep = 64;

  // A forked child must not inherit a mutex that another thread holds.
  static void Lock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Lock(); }
  static void Unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex.Unlock(); }

  std::map<Version, std::weak_ptr<const FileInfo>> files_ ABSL_GUARDED_BY(mutex);
  // The number of entries at which those of closed files are next removed.
  size_t sweep_at_ ABSL_GUARDED_BY(mutex) = kFirstSweep;
};

}  // namespace

std::shared_ptr<const FileInfo> Hold(const File& file) {
  static absl::NoDestructor<HeldFiles> files;
  return files->Hold(file);
}

}  // namespace tidegate::internal
