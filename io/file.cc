#include "tidegate/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// O_NONBLOCK keeps open() from waiting on a pipe.
constexpr int kOpenFlags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;

absl::Status OpenError(const std::string& path, int error) {
  struct stat link{};
  if (error == ENOENT && lstat(path.c_str(), &link) == 0) {
    return absl::NotFoundError(absl::StrCat(
        path, ": a symbolic link to a file that does not exist. Download or copy it again."));
  }
  const std::string message = absl::StrCat(path, ": ", std::generic_category().message(error));
  if (error == ENOENT || error == ENOTDIR) return absl::NotFoundError(message);
  const bool system_at_fault =
      error == EMFILE || error == ENFILE || error == ENOMEM || error == EIO;
  return system_at_fault ? absl::UnavailableError(message) : absl::InvalidArgumentError(message);
}

absl::StatusOr<FileInfo> Describe(int descriptor, const std::string& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) return OpenError(path, errno);
  if (!S_ISREG(status.st_mode)) {
    const std::string_view kind = S_ISDIR(status.st_mode)    ? "a folder"
                                  : S_ISFIFO(status.st_mode) ? "a pipe"
                                                             : "a device";
    return absl::InvalidArgumentError(
        absl::StrCat(path, ": ", kind, ", where a regular file is needed"));
  }
  return FileInfo{
      .path = path,
      .size = Bytes(status.st_size),
      .device = status.st_dev,
      .inode = status.st_ino,
      .modified_ns = static_cast<int64_t>(
          (static_cast<uint64_t>(status.st_mtim.tv_sec) * 1'000'000'000) + status.st_mtim.tv_nsec),
  };
}

absl::Status Changed(const std::string& path) {
  return absl::InvalidArgumentError(absl::StrCat(
      path,
      ": the file changed while in use, and its old contents are gone. Load it anew once nothing "
      "is writing to it. To save over a file that is in use, write another and rename it."));
}

// For a file that had no descriptor to hold it.
absl::Status Replaced(const std::string& path) {
  return absl::InvalidArgumentError(absl::StrCat(
      path,
      ": the file changed while in use: it was replaced or deleted. Load it anew. With a higher "
      "`ulimit -Hn` it would have been kept open."));
}

}  // namespace

absl::StatusOr<std::shared_ptr<File>> File::Open(const std::string& path) {
  const int descriptor = open(path.c_str(), kOpenFlags);
  if (descriptor < 0) return OpenError(path, errno);
  return Adopt(descriptor, path, path);
}

absl::StatusOr<std::shared_ptr<File>> File::Adopt(int descriptor, const std::string& path,
                                                  const std::string& reopen_path) {
  std::shared_ptr<File> file = absl::WrapUnique(new File(descriptor));
  TG_ASSIGN_OR_RETURN(file->info_, Describe(descriptor, path));
  file->size_ = file->info_.size.count();
  // With O_NONBLOCK, io_uring may refuse a read that has to wait for the disk.
  fcntl(descriptor, F_SETFL, 0);

  file->direct_ = open(reopen_path.c_str(), kOpenFlags | O_DIRECT);
  if (file->direct_ >= 0) {
    const absl::StatusOr<FileInfo> again = Describe(file->direct_, path);
    file->direct_works_ =
        again.ok() && *again == file->info_ && fcntl(file->direct_, F_SETFL, O_DIRECT) == 0;
  }
  return file;
}

absl::StatusOr<std::shared_ptr<File>> File::Reopen(const FileInfo& info) {
  int descriptor = info.is_open() ? -1 : open(info.path.c_str(), kOpenFlags);
  // It is asked again, since another thread may have called KeepOpen() and replaced the file.
  const bool held = info.is_open();
  if (held) {
    if (descriptor >= 0) close(descriptor);
    descriptor = fcntl(*info.descriptor, F_DUPFD_CLOEXEC, 0);
  }
  if (descriptor < 0) return errno == ENOENT ? Replaced(info.path) : OpenError(info.path, errno);
  // Copies of a descriptor share their flags, so the one with O_DIRECT has to be opened.
  TG_ASSIGN_OR_RETURN(
      std::shared_ptr<File> file,
      Adopt(descriptor, info.path, held ? absl::StrCat("/proc/self/fd/", descriptor) : info.path));
  if (!file->info().IsSameFile(info)) return Replaced(info.path);
  if (file->info() != info) return Changed(info.path);
  return file;
}

absl::Status File::CheckVersion(const FileInfo& info) {
  if (!info.is_open()) return Reopen(info).status();
  TG_ASSIGN_OR_RETURN(const FileInfo now, Describe(*info.descriptor, info.path));
  return now == info ? absl::OkStatus() : Changed(info.path);
}

File::File(std::string path, int buffered, int direct)
    : info_{.path = std::move(path)},
      writable_(true),
      buffered_(buffered),
      direct_(direct),
      direct_works_(direct >= 0) {}

File::~File() {
  close(buffered_);
  if (direct_ >= 0) close(direct_);
}

absl::Status File::Read(uint64_t offset, std::span<std::byte> buffer) const {
  while (!buffer.empty() && offset < size_) {
    const int descriptor = DescriptorFor(offset, buffer);
    const ssize_t count =
        pread(descriptor, buffer.data(), buffer.size(), static_cast<off_t>(offset));
    const int error = errno;
    if (count > 0) {
      offset += count;
      buffer = buffer.subspan(count);
    } else if (count == 0) {
      return Changed(info_.path);
    } else if (!ShouldRetry(descriptor, error)) {
      return absl::DataLossError(absl::StrCat(info_.path, ": cannot read at byte ", offset, ": ",
                                              std::generic_category().message(error)));
    }
  }
  return writable_ ? absl::OkStatus() : CheckUnchanged();
}

absl::StatusOr<std::string> File::ReadText(uint64_t offset, Bytes length) const {
  const Bytes size(size_.load());
  const Bytes left = Excess(size, Bytes(offset));
  std::string text(std::min(length, left).count(), '\0');
  TG_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

bool File::IsWritable(uint64_t offset, Bytes length) const {
  const uint64_t size = size_;
  return writable_ && offset <= size && length.count() <= size - offset;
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

int File::DescriptorFor(uint64_t offset, std::span<const std::byte> buffer) const {
  const uint64_t bits = offset | reinterpret_cast<uintptr_t>(buffer.data()) | buffer.size();
  return direct_works_ && bits % kDirectAlignment.count() == 0 ? direct_ : buffered_;
}

bool File::ShouldRetry(int descriptor, int error) const {
  // Some file systems accept the flag and then refuse the transfer, or this kind of memory.
  if (descriptor == direct_ && (error == EINVAL || error == EFAULT || error == EOPNOTSUPP)) {
    direct_works_ = false;
    return true;
  }
  return error == EINTR;
}

absl::Status File::CheckUnchanged() const {
  TG_ASSIGN_OR_RETURN(const FileInfo now, Describe(buffered_, info_.path));
  return now == info_ ? absl::OkStatus() : Changed(info_.path);
}

}  // namespace tidegate::internal
