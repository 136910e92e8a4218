// A new file that takes the place of another only once it is whole and on the disk.
//
// Destroying it before Commit() leaves no trace. Errors do not name the path. Thread-compatible.

#ifndef TIDEGATE_IO_ATOMIC_FILE_H_
#define TIDEGATE_IO_ATOMIC_FILE_H_

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace tidegate::internal {

class AtomicFile {
 public:
  explicit AtomicFile(std::string path) : path_(std::move(path)) {}
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  // It takes the permissions of the file that it will replace. A link is replaced and not
  // followed, since model caches link many names to one file.
  absl::Status Open();
  absl::Status Append(std::span<const std::byte> bytes) const;
  absl::Status Commit();

 private:
  const std::string path_;
  // The path of the temporary file, while that exists.
  std::string partial_;
  int descriptor_ = -1;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_ATOMIC_FILE_H_
