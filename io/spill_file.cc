#include "tidegate/io/spill_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <functional>
#include <limits>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

std::string Environment(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

bool IsInMemory(const std::string& dir) {
  struct statfs system{};
  return statfs(dir.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || std::cmp_equal(system.f_type, RAMFS_MAGIC));
}

// The folders to try, with the best first.
std::vector<std::string> SpillFolders(const std::string& dir) {
  const std::string chosen = dir.empty() ? Environment("TIDEGATE_SPILL_DIR") : dir;
  if (!chosen.empty()) return {chosen};
  std::vector<std::string> folders = {Environment("TMPDIR"), "/var/tmp", "/tmp"};
  std::erase(folders, "");
  std::ranges::stable_partition(folders, std::not_fn(IsInMemory));
  return folders;
}

uint64_t LargestFile() {
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_FSIZE, &limit);
  return std::min<uint64_t>(limit.rlim_cur, std::numeric_limits<off_t>::max());
}

// Returns 0, or an errno value.
int Fallocate(int descriptor, uint64_t offset, Bytes length) {
  int error = EINTR;
  while (error == EINTR) {
    error =
        posix_fallocate(descriptor, static_cast<off_t>(offset), static_cast<off_t>(length.count()));
  }
  return error;
}

}  // namespace

SpillFile::SpillFile(std::string path, int buffered, int direct)
    : File(std::move(path), buffered, direct) {}

absl::StatusOr<std::shared_ptr<SpillFile>> SpillFile::Create(const std::string& dir,
                                                             const WarningSink& warn) {
  absl::Status first_error;
  for (const std::string& folder : SpillFolders(dir)) {
    absl::StatusOr<std::shared_ptr<SpillFile>> file = CreateIn(folder);
    first_error.Update(file.status());
    if (!file.ok()) continue;
    if (warn && IsInMemory(folder)) {
      warn(absl::StrCat(folder, " is in memory (tmpfs), so a spill file there frees none. ",
                        "Set TIDEGATE_SPILL_DIR to a folder on a disk."));
    }
    return file;
  }
  return first_error;
}

absl::StatusOr<std::shared_ptr<SpillFile>> SpillFile::CreateIn(const std::string& dir) {
  int descriptor = open(dir.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
  std::string name = absl::StrCat("/proc/self/fd/", descriptor);
  // Not every file system has files without names.
  const bool named = descriptor < 0;
  if (named) {
    name = dir + "/tidegate-spill-XXXXXX";
    descriptor = mkostemp(name.data(), O_CLOEXEC);
  }
  if (descriptor < 0) {
    const std::string cause = std::generic_category().message(errno);
    return absl::InvalidArgumentError(absl::StrCat(dir, ": cannot create a spill file: ", cause,
                                                   ". Choose another folder for spill files."));
  }
  const int direct = open(name.c_str(), O_RDWR | O_CLOEXEC | O_DIRECT);
  if (named) unlink(name.c_str());
  return absl::WrapUnique(new SpillFile(dir + "/(spill file)", descriptor, direct));
}

absl::StatusOr<std::shared_ptr<SpillFile>> SpillFile::CreateInMemory() {
  const int descriptor = memfd_create("tidegate", MFD_CLOEXEC);
  if (descriptor < 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot create a file in memory: ", std::generic_category().message(errno)));
  }
  return absl::WrapUnique(new SpillFile("(host memory)", descriptor, -1));
}

absl::Status SpillFile::Allocate(uint64_t offset, Bytes length) {
  if (length == 0_B) return absl::OkStatus();
  // Asking the kernel for more than the limit would raise SIGXFSZ.
  const uint64_t largest = LargestFile();
  if (offset > largest || length.count() > largest - offset) return NoRoom(length, EFBIG);

  const MutexLock lock(resizing_);
  const uint64_t old_size = size();
  // The part that is already inside the file may hold old contents.
  const Bytes reused = std::min(length, Bytes(old_size - std::min(old_size, offset)));
  if (reused > 0_B && !Deallocate(offset, reused)) TG_RETURN_IF_ERROR(WriteZeros(offset, reused));
  if (const int error = Fallocate(descriptor(), offset, length); error != 0) {
    // A failed call may keep what it took, which would leave the disk full for everyone.
    Deallocate(offset, length);
    [[maybe_unused]] const int ignored = ftruncate(descriptor(), static_cast<off_t>(old_size));
    return NoRoom(length, error);
  }
  set_size(std::max(old_size, offset + length.count()));
  return absl::OkStatus();
}

bool SpillFile::Deallocate(uint64_t offset, Bytes length) const {
  return fallocate(descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                   static_cast<off_t>(offset), static_cast<off_t>(length.count())) == 0;
}

absl::Status SpillFile::WriteZeros(uint64_t offset, Bytes length) {
  const std::vector<std::byte> zeros(std::min(length, 1_MiB).count());
  for (uint64_t at = 0; at < length.count(); at += zeros.size()) {
    TG_RETURN_IF_ERROR(
        Write(offset + at, std::span(zeros).first(std::min(zeros.size(), length.count() - at))));
  }
  return absl::OkStatus();
}

absl::Status SpillFile::NoRoom(Bytes more, int error) const {
  return absl::UnavailableError(absl::StrCat(
      info().path, ": cannot add ", more, " to its ", Bytes(size()), ": ",
      std::generic_category().message(error),
      error == EFBIG ? ". Raise `ulimit -f`" : ". Make room", ", or spill to another folder."));
}

}  // namespace tidegate::internal
