// The parts of File that only a spill file uses.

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

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"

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

// The best comes first.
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

// Returns the error's number, or 0.
int TakeRoom(int descriptor, uint64_t offset, Bytes length) {
  int error = EINTR;
  while (error == EINTR) {
    error =
        posix_fallocate(descriptor, static_cast<off_t>(offset), static_cast<off_t>(length.count()));
  }
  return error;
}

}  // namespace

absl::StatusOr<std::shared_ptr<File>> File::CreateSpill(const std::string& dir,
                                                        const WarningSink& warn) {
  absl::Status first_error;
  for (const std::string& folder : SpillFolders(dir)) {
    absl::StatusOr<std::shared_ptr<File>> file = CreateSpillIn(folder);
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

absl::StatusOr<std::shared_ptr<File>> File::CreateSpillIn(const std::string& dir) {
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
  auto file = std::make_shared<File>(Private{}, descriptor);
  file->direct_ = open(name.c_str(), O_RDWR | O_CLOEXEC | O_DIRECT);
  if (named) unlink(name.c_str());
  file->direct_works_ = file->direct_ >= 0;
  file->spill_ = true;
  file->info_.path = dir + "/(spill file)";
  return file;
}

absl::StatusOr<std::shared_ptr<File>> File::CreateInMemory() {
  const int descriptor = memfd_create("tidegate", MFD_CLOEXEC);
  if (descriptor < 0) {
    return absl::UnavailableError(
        absl::StrCat("cannot create a file in memory: ", std::generic_category().message(errno)));
  }
  auto file = std::make_shared<File>(Private{}, descriptor);
  file->spill_ = true;
  file->info_.path = "(host memory)";
  return file;
}

bool File::Punch(uint64_t offset, Bytes length) const {
  return fallocate(buffered_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                   static_cast<off_t>(offset), static_cast<off_t>(length.count())) == 0;
}

absl::Status File::Retake(uint64_t offset, Bytes length) {
  if (Punch(offset, length)) {
    const int error = TakeRoom(buffered_, offset, length);
    return error == 0 ? absl::OkStatus() : NoRoom(length, error);
  }
  const std::vector<std::byte> zeros(std::min(length, 1_MiB).count());
  for (uint64_t at = 0; at < length.count(); at += zeros.size()) {
    TG_RETURN_IF_ERROR(
        Write(offset + at, std::span(zeros).first(std::min(zeros.size(), length.count() - at))));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> File::Grow(Bytes more) {
  if (!spill_) return absl::FailedPreconditionError(info_.path + ": only a spill file can grow");
  const std::scoped_lock lock(growing_);
  const uint64_t size = size_;
  if (more == 0_B) return size;
  // Asking the kernel for more than the limit would raise SIGXFSZ.
  const uint64_t largest = LargestFile();
  const int error =
      size > largest || more.count() > largest - size ? EFBIG : TakeRoom(buffered_, size, more);
  if (error == 0) return size_.fetch_add(more.count());
  // A failed call may keep what it took, which would leave the disk full for everyone.
  [[maybe_unused]] const int ignored = ftruncate(buffered_, static_cast<off_t>(size));
  return NoRoom(more, error);
}

absl::Status File::NoRoom(Bytes more, int error) const {
  return absl::UnavailableError(absl::StrCat(
      info_.path, ": cannot add ", more, " to its ", Bytes(size_.load()), ": ",
      std::generic_category().message(error),
      error == EFBIG ? ". Raise `ulimit -f`" : ". Make room", ", or spill to another folder."));
}

bool File::IsWritable(uint64_t offset, Bytes length) const {
  const uint64_t size = size_;
  return spill_ && offset <= size && length.count() <= size - offset;
}

absl::Status File::Write(uint64_t offset, std::span<const std::byte> buffer) {
  if (!IsWritable(offset, Bytes(buffer.size()))) {
    return absl::FailedPreconditionError(absl::StrCat(info_.path, ": no room was taken for ",
                                                      buffer.size(), " bytes at byte ", offset));
  }
  while (!buffer.empty()) {
    const int descriptor = DescriptorFor(offset, buffer);
    const ssize_t count =
        pwrite(descriptor, buffer.data(), buffer.size(), static_cast<off_t>(offset));
    const int error = count == 0 ? ENOSPC : errno;
    if (count > 0) {
      offset += count;
      buffer = buffer.subspan(count);
    } else if (!ShouldRetry(descriptor, error)) {
      return absl::UnavailableError(absl::StrCat(info_.path, ": cannot write at byte ", offset,
                                                 ": ", std::generic_category().message(error)));
    }
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
