// Identifies one version of one file, so that a later change to the file can be noticed.

#ifndef TIDEGATE_IO_FILE_INFO_H_
#define TIDEGATE_IO_FILE_INFO_H_

#include <cstdint>
#include <string>

#include "tidegate/base/bytes.h"

namespace tidegate {

struct FileInfo {
  std::string path;
  Bytes size;
  uint64_t inode = 0;
  int64_t modified_ns = 0;

  friend bool operator==(const FileInfo&, const FileInfo&) = default;
};

}  // namespace tidegate

#endif  // TIDEGATE_IO_FILE_INFO_H_
