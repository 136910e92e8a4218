// An open regular file: one that is only read, which notices when it is changed, or a spill file.
//
// Thread-safe. Each call is a blocking system call or two; IoQueue makes them asynchronous.
// Every error begins with the path.

#ifndef TIDEGATE_IO_FILE_H_
#define TIDEGATE_IO_FILE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/warning.h"
#include "tidegate/io/file_info.h"

namespace tidegate::internal {

class File {
  struct Private {};

 public:
  // A transfer bypasses the page cache only if its offset, address and size are multiples of this.
  static constexpr Bytes kDirectAlignment = 4_KiB;

  // Follows symbolic links, and never waits on a pipe or a device. kNotFound or kInvalidArgument
  // if the path is not a regular file that may be read.
  static absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path);
  // kInvalidArgument if the file is no longer that version.
  static absl::StatusOr<std::shared_ptr<File>> Reopen(const FileInfo& info);

  // An empty file with no name, so that it vanishes with the process. An empty `dir` means
  // TIDEGATE_SPILL_DIR, or else the first of TMPDIR, /var/tmp and /tmp that is on a disk and takes
  // the file. Warns if the folder is in memory.
  static absl::StatusOr<std::shared_ptr<File>> CreateSpill(const std::string& dir,
                                                           const WarningSink& warn);

  // The same in memory, where pages can be pinned.
  static absl::StatusOr<std::shared_ptr<File>> CreateInMemory();

  File(Private, int descriptor) : buffered_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  // As it was when opened.
  const FileInfo& info() const { return info_; }

  // Fills `buffer`, or as much of it as lies before the end of the file. Fails if a file that is
  // only read has changed since it was opened.
  absl::Status Read(uint64_t offset, std::span<std::byte> buffer) const;

  // Up to `length` bytes. It allocates no more than the file holds.
  absl::StatusOr<std::string> ReadText(uint64_t offset, Bytes length) const;

  // Takes room on the disk for `more` zeros at the end of a spill file, and returns their offset.
  // kUnavailable, with nothing changed, if the disk or the process's limit has no room.
  absl::StatusOr<uint64_t> Grow(Bytes more);

  // Gives room that Grow() has taken back to the system, and returns whether it could.
  bool Punch(uint64_t offset, Bytes length) const;
  // Takes such room again, as zeros.
  absl::Status Retake(uint64_t offset, Bytes length);

  // Whether these bytes lie in room that Grow() has taken, which is all that may be written.
  bool IsWritable(uint64_t offset, Bytes length) const;
  absl::Status Write(uint64_t offset, std::span<const std::byte> buffer);

  // The best descriptor for such a transfer. The file owns it.
  int DescriptorFor(uint64_t offset, std::span<const std::byte> buffer) const;

  // The one that goes through the page cache.
  int descriptor() const { return buffered_; }

  // False once the file system has refused to bypass the page cache.
  bool bypasses_cache() const { return direct_works_; }

 private:
  static absl::StatusOr<std::shared_ptr<File>> CreateSpillIn(const std::string& dir);

  absl::Status NoRoom(Bytes more, int error) const;

  // Whether a transfer that failed with `error` is worth another try.
  bool ShouldRetry(int descriptor, int error) const;
  absl::Status CheckUnchanged() const;

  FileInfo info_;
  bool spill_ = false;
  const int buffered_;
  int direct_ = -1;
  mutable std::atomic<bool> direct_works_ = false;
  std::mutex growing_;
  std::atomic<uint64_t> size_ = 0;  // Written under growing_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_FILE_H_
