// Names bytes in a file, so that they can be read when they are needed.
//
// A range holds no descriptor, so a checkpoint may have any number of shards. It remembers the
// file's version: reading it after the file has changed is an error. Values, cheap to copy.

#ifndef TIDEGATE_OFFLOAD_FILE_RANGE_H_
#define TIDEGATE_OFFLOAD_FILE_RANGE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/io/file_info.h"

namespace tidegate {

struct FileRange {
  // In the file as it is now. kNotFound or kInvalidArgument, naming the path, unless that is a
  // regular file which may be read and has these bytes. Other ranges may share the result's `file`.
  static absl::StatusOr<FileRange> Open(const std::string& path, uint64_t offset, Bytes length);

  // kInvalidArgument unless the range has a file and lies inside it. Makes no system call.
  absl::Status Check() const;

  std::shared_ptr<const FileInfo> file;
  uint64_t offset = 0;
  Bytes length;
};

// Where in device memory a storage from a file may lie.
enum class FilePlacement : uint8_t {
  // Aligned to 256 bytes. Unless it starts on a page of the file, it is copied through a buffer.
  kAligned,
  // If the processor can reach the device's memory, the disk reads straight into it. The address is
  // then aligned only as far as the file offset is, and the storage may take one more page.
  kInPlace,
};

// How far into its device memory the range then starts, where the processor can reach that memory.
Bytes SkewOf(const FileRange& range, FilePlacement placement);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_FILE_RANGE_H_
