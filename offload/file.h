// A regular file, open for reading at any offset, which notices when it is changed.
//
// Thread-safe. Each call is a blocking system call or two; IoQueue makes them asynchronous.
// Every error begins with the path.

#ifndef TIDEGATE_OFFLOAD_FILE_H_
#define TIDEGATE_OFFLOAD_FILE_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate {

// One version of one file. It holds no descriptor, so a checkpoint may have any number of shards.
struct FileInfo {
  std::string path;
  Bytes size;
  uint64_t inode = 0;
  int64_t modified_ns = 0;

  friend bool operator==(const FileInfo&, const FileInfo&) = default;
};

struct FileRange {
  std::shared_ptr<const FileInfo> file;
  uint64_t offset = 0;
  Bytes length;
};

class File {
  struct Private {};

 public:
  // A read bypasses the page cache only if its offset, address and size are multiples of this.
  static constexpr Bytes kDirectAlignment = 4_KiB;

  // Follows symbolic links, and never waits on a pipe or a device. kNotFound or kInvalidArgument
  // if the path is not a regular file that may be read.
  static absl::StatusOr<std::shared_ptr<File>> Open(const std::string& path);
  // kInvalidArgument if the file is no longer that version.
  static absl::StatusOr<std::shared_ptr<File>> Reopen(const FileInfo& info);

  File(Private, int descriptor) : buffered_(descriptor) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const FileInfo& info() const { return info_; }

  // Fills `buffer`, or as much of it as lies before the end of the file. An aligned read bypasses
  // the page cache where the file system allows. Fails if the file has changed since it was opened.
  absl::Status Read(uint64_t offset, std::span<std::byte> buffer) const;

  // Up to `length` bytes. It allocates no more than the file holds.
  absl::StatusOr<std::string> ReadText(uint64_t offset, Bytes length) const;

  // False once the file system has refused to bypass the page cache.
  bool bypasses_cache() const { return direct_works_; }

 private:
  absl::Status CheckUnchanged() const;

  FileInfo info_;
  const int buffered_;
  int direct_ = -1;
  mutable std::atomic<bool> direct_works_ = false;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_FILE_H_
