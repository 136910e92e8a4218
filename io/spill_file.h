// A temporary file with no name, so that it vanishes with the process.
//
// The file is sparse: space is allocated for a range before the range is written, so a full disk
// shows then and not in the middle of a write. Thread-safe.

#ifndef TIDEGATE_IO_SPILL_FILE_H_
#define TIDEGATE_IO_SPILL_FILE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/warning.h"
#include "tidegate/io/file.h"

namespace tidegate::internal {

class SpillFile final : public File {
 public:
  // An empty `dir` means TIDEGATE_SPILL_DIR, or else the first of TMPDIR, /var/tmp and /tmp that is
  // on a disk and takes the file. Warns if the folder is in memory.
  static absl::StatusOr<std::shared_ptr<SpillFile>> Create(const std::string& dir,
                                                           const WarningSink& warn);
  // The same kind of file in RAM (a memfd), whose pages can be pinned.
  static absl::StatusOr<std::shared_ptr<SpillFile>> CreateInMemory();

  // Allocates space for a range, which then reads as zeros, and extends the file if need be.
  // kUnavailable, with no space taken, if the disk or the process's file size limit has no room.
  absl::Status Allocate(uint64_t offset, Bytes length);
  // Gives a range's space back by punching a hole. False if the file system cannot do that.
  bool Deallocate(uint64_t offset, Bytes length) const;

 private:
  SpillFile(std::string path, int buffered, int direct);

  static absl::StatusOr<std::shared_ptr<SpillFile>> CreateIn(const std::string& dir);

  absl::Status WriteZeros(uint64_t offset, Bytes length);
  absl::Status NoRoom(Bytes more, int error) const;

  // Held while the size changes.
  Mutex resizing_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_SPILL_FILE_H_
