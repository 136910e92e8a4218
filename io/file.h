// An open regular file, with direct I/O where the file system and the alignment allow it.
//
// A file from Open() is read-only, and its reads fail once another program has changed it. The one
// kind that can be written is SpillFile.
//
// Thread-safe. Each call is a blocking system call or two; IoQueue makes them asynchronous.
// Every error begins with the path.

#ifndef TIDEGATE_IO_FILE_H_
#define TIDEGATE_IO_FILE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/io/file_info.h"

namespace tidegate::internal {

class File {
 public:
  // A transfer bypasses the page cache only if its offset, address and size are multiples of this.
  static constexpr Bytes kDirectAlignment = 4_KiB;

  // Follows symbolic links, and never waits on a pipe or a device. kNotFound or kInvalidArgument
  // if the path is not a regular file that may be read.
  static absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path);
  // Opens the same file again, through its descriptor if `info` has one. kInvalidArgument if the
  // file is no longer that version.
  static absl::StatusOr<std::shared_ptr<File>> Reopen(const FileInfo& info);
  // The same check alone. With a descriptor it is one system call.
  static absl::Status CheckVersion(const FileInfo& info);

  File(const File&) = delete;
  File& operator=(const File&) = delete;
  virtual ~File();

  // The file's version when it was opened.
  const FileInfo& info() const { return info_; }

  // Fills `buffer`, or as much of it as lies before the end of the file. Fails if a file that is
  // only read has changed since it was opened.
  absl::Status Read(uint64_t offset, std::span<std::byte> buffer) const;

  // Reads up to `length` bytes, and allocates no more than the file holds.
  absl::StatusOr<std::string> ReadText(uint64_t offset, Bytes length) const;

  // Whether the file is writable and has these bytes. A write never makes a file longer.
  bool IsWritable(uint64_t offset, Bytes length) const;
  absl::Status Write(uint64_t offset, std::span<const std::byte> buffer);

  // The best descriptor for such a transfer. The file owns it.
  int DescriptorFor(uint64_t offset, std::span<const std::byte> buffer) const;

  // The descriptor that goes through the page cache.
  int descriptor() const { return buffered_; }

  // False once the file system has refused to bypass the page cache.
  bool bypasses_cache() const { return direct_works_; }

 protected:
  // An empty, writable file. It takes over both descriptors; `direct` may be -1.
  File(std::string path, int buffered, int direct);

  uint64_t size() const { return size_; }
  void set_size(uint64_t size) { size_ = size; }

 private:
  explicit File(int descriptor) : buffered_(descriptor) {}

  // Takes over a descriptor of the file at `path`. `reopen_path` gives the one for direct I/O.
  static absl::StatusOr<std::shared_ptr<File>> Adopt(int descriptor, const std::string& path,
                                                     const std::string& reopen_path);

  // Whether a transfer that failed with `error` is worth another try.
  bool ShouldRetry(int descriptor, int error) const;
  absl::Status CheckUnchanged() const;

  FileInfo info_;
  const bool writable_ = false;
  const int buffered_;
  // Opened with O_DIRECT, or -1.
  int direct_ = -1;
  mutable std::atomic<bool> direct_works_ = false;
  std::atomic<uint64_t> size_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_FILE_H_
