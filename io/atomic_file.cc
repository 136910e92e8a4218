#include "tidegate/io/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

absl::Status Cannot(std::string_view what) {
  const std::string cause = std::generic_category().message(errno);
  return absl::UnavailableError(absl::StrCat("cannot ", what, ": ", cause));
}

// A rename survives a power cut only once its folder is synced.
absl::Status SyncFolderOf(const std::string& path) {
  const std::filesystem::path folder = std::filesystem::path(path).replace_filename(".");
  const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  // A folder may be writable but not readable, and some file systems cannot sync one.
  if (descriptor < 0) return errno == EACCES ? absl::OkStatus() : Cannot("open its folder");
  const absl::Cleanup done = [descriptor] { close(descriptor); };
  return fsync(descriptor) == 0 || errno == EINVAL ? absl::OkStatus() : Cannot("sync its folder");
}

}  // namespace

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) close(descriptor_);
  if (!partial_.empty()) unlink(partial_.c_str());
}

absl::Status AtomicFile::Open() {
  struct stat old = {};
  const bool exists = stat(path_.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) return absl::InvalidArgumentError("not a regular file");
  // /dev/stdout can lead to a regular file through /proc, and renaming would replace the link.
  std::error_code no_link;
  if (std::filesystem::read_symlink(path_, no_link).string().starts_with("/proc/")) {
    return absl::InvalidArgumentError("not a regular file, but a link to an open one");
  }
  const mode_t mode = exists ? old.st_mode & ACCESSPERMS : DEFFILEMODE;
  for (int attempt = 0; descriptor_ < 0; ++attempt) {
    std::string name = absl::StrCat(path_, ".", attempt, ".partial");
    descriptor_ = open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (descriptor_ < 0 && errno != EEXIST) return Cannot("write");
    if (descriptor_ >= 0) partial_ = std::move(name);
  }
  // This undoes the umask. It fails only where files have no permissions of their own.
  if (exists) fchmod(descriptor_, mode);
  return absl::OkStatus();
}

absl::Status AtomicFile::Append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return Cannot("write");
    if (written > 0) bytes = bytes.subspan(static_cast<size_t>(written));
  }
  return absl::OkStatus();
}

absl::Status AtomicFile::Commit() {
  // A network file system may report a full disk only now.
  if (fsync(descriptor_) != 0 || close(std::exchange(descriptor_, -1)) != 0) return Cannot("write");
  if (std::rename(partial_.c_str(), path_.c_str()) != 0) return Cannot("replace it");
  partial_.clear();
  return SyncFolderOf(path_);
}

}  // namespace tidegate::internal
