#include "tidegate/io/held_files.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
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

// Returns a descriptor, or -1 with errno set. It leaves a quarter of the soft limit to the program,
// and to the reads of held files.
int OpenBeyondShare(const std::string& path) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return -1;
  if (open_descriptors < limit.rlim_max - (limit.rlim_cur / 4))
    return open(path.c_str(), O_RDONLY | O_CLOEXEC);
  errno = EMFILE;
  return -1;
}

// Closes the descriptor, if there is one.
struct DescriptorSlot {
  DescriptorSlot() = default;
  DescriptorSlot(const DescriptorSlot&) = delete;
  DescriptorSlot& operator=(const DescriptorSlot&) = delete;
  ~DescriptorSlot() {
    if (number < 0) return;
    close(number);
    --open_descriptors;
  }

  std::atomic<int> number = -1;
};

// Returns false if `descriptor` is -1. REQUIRES: the file is not open.
bool GiveDescriptor(const FileInfo& info, int descriptor) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
  if (descriptor < 0) return false;
  *info.descriptor = descriptor;
  ++open_descriptors;
  return true;
}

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
    const auto slot = std::make_shared<DescriptorSlot>();
    info.descriptor = {slot, &slot->number};
    GiveDescriptor(info, Duplicate(file.descriptor()));
    auto held = std::make_shared<const FileInfo>(std::move(info));
    entry = held;
    return held;
  }

  absl::Status KeepOpen(const std::string& path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return absl::OkStatus();
    const FileInfo wanted = {.device = status.st_dev, .inode = status.st_ino};
    const MutexLock lock(mutex);
    for (const auto& [version, entry] : files_) {
      const std::shared_ptr<const FileInfo> held = entry.lock();
      if (held == nullptr || held->is_open() || !held->IsSameFile(wanted)) continue;
      if (!GiveDescriptor(*held, OpenBeyondShare(path))) {
        const int error = errno;
        return absl::ErrnoToStatus(error, absl::StrCat(path, ": cannot keep it open"));
      }
    }
    return absl::OkStatus();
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

HeldFiles& Files() {
  static absl::NoDestructor<HeldFiles> files;
  return *files;
}

}  // namespace

std::shared_ptr<const FileInfo> Hold(const File& file) { return Files().Hold(file); }

absl::Status KeepOpen(const std::string& path) { return Files().KeepOpen(path); }

}  // namespace tidegate::internal
