// Names bytes in a file, so that they can be read when they are needed.
//
// A range keeps its file open, so the bytes outlast a file that is deleted or has another renamed
// over it. All ranges of a file share one descriptor, and a checkpoint may have any number of
// shards. Reading a range is an error once the file itself has been written to or truncated, which
// its size or modification time shows. Ranges are cheap to copy.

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
  // Returns a range of the file's current version. Fails with kNotFound or kInvalidArgument, naming
  // the path, unless that is a readable regular file that contains the range. Other ranges may
  // share the result's `file`.
  static absl::StatusOr<FileRange> Open(const std::string& path, uint64_t offset, Bytes length);

  // kInvalidArgument unless the range has a file and lies inside it. Makes no system call.
  absl::Status Check() const;

  std::shared_ptr<const FileInfo> file;
  uint64_t offset = 0;
  Bytes length;
};

// Where in device memory a storage from a file may lie.
enum class FilePlacement : uint8_t {
  // The storage is aligned to 256 bytes. Unless it starts on a page boundary of the file, it is
  // copied through a staging buffer.
  kAligned,
  // If the processor can reach the device's memory, the disk reads straight into it. The address is
  // then aligned only as far as the file offset is, and the storage may take one more page.
  kInPlace,
};

// Returns the offset of the range's first byte within its device memory, on a device whose memory
// the processor can reach. For kInPlace that is the range's offset within a page of the file, as
// direct I/O requires. For kAligned, or an empty range, it is 0.
Bytes SkewOf(const FileRange& range, FilePlacement placement);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_FILE_RANGE_H_
