// Identifies one version of one file, so that a later change to the file can be noticed.

#ifndef TIDEGATE_IO_FILE_INFO_H_
#define TIDEGATE_IO_FILE_INFO_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "tidegate/base/bytes.h"

namespace tidegate {

struct FileInfo {
  std::string path;
  Bytes size;
  uint64_t device = 0;
  uint64_t inode = 0;
  int64_t modified_ns = 0;
  // Keeps the file readable after `path` has been deleted or given to another file. It is null or
  // -1 if there is none, and is no part of the version. Only -1 is ever replaced.
  std::shared_ptr<std::atomic<int>> descriptor;

  bool is_open() const { return descriptor != nullptr && *descriptor >= 0; }

  bool IsSameFile(const FileInfo& other) const {
    return device == other.device && inode == other.inode;
  }

  friend bool operator==(const FileInfo& a, const FileInfo& b) {
    return a.IsSameFile(b) && a.size == b.size && a.modified_ns == b.modified_ns &&
           a.path == b.path;
  }
};

}  // namespace tidegate

#endif  // TIDEGATE_IO_FILE_INFO_H_
