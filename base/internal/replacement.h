// A new file that takes the place of another only once it is whole and on the disk.
//
// Destroying it before Commit() leaves no trace. Errors do not name the path. Thread-compatible.

#ifndef TIDEGATE_BASE_INTERNAL_REPLACEMENT_H_
#define TIDEGATE_BASE_INTERNAL_REPLACEMENT_H_

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status.h"

namespace tidegate::internal {

class Replacement {
 public:
  explicit Replacement(std::string path) : path_(std::move(path)) {}
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement();

  // It takes the permissions of the file that it will replace. A link is replaced and not
  // followed, since model caches link many names to one file.
  absl::Status Open();
  absl::Status Append(std::span<const std::byte> bytes) const;
  absl::Status Commit();

 private:
  const std::string path_;
  // Empty unless there is such a file.
  std::string partial_;
  int descriptor_ = -1;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_REPLACEMENT_H_
