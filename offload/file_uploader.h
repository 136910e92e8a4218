// Moves bytes from files to a device through a small ring of pinned buffers.
//
// The caller first says which ranges it will want, then takes their bytes in that order. Reads run
// ahead across ranges and files, as far as the ring allows, and bypass the page cache where they
// can. Neighbouring ranges share reads, and need no alignment. One thread at a time may use it.

#ifndef TIDEGATE_OFFLOAD_FILE_UPLOADER_H_
#define TIDEGATE_OFFLOAD_FILE_UPLOADER_H_

#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/offload/internal/file.h"
#include "tidegate/offload/internal/io_queue.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate {

using internal::File;
using internal::IoQueue;

struct UploaderOptions {
  // The most that one read takes: a multiple of File::kDirectAlignment.
  Bytes buffer_size = 4_MiB;
  // At least two. Half of them are with the disk at once.
  size_t buffers = 6;
};

class FileUploader {
  struct Private {};

 public:
  static absl::StatusOr<std::unique_ptr<FileUploader>> Create(Runtime& runtime,
                                                              const UploaderOptions& options = {});

  FileUploader(Private, std::shared_ptr<SyncManager> sync, HostTimeline timeline);
  FileUploader(const FileUploader&) = delete;
  FileUploader& operator=(const FileUploader&) = delete;
  // Waits for the reads in flight, but not for the copies.
  ~FileUploader();

  // Appends to the bytes that Upload() will take. Refuses a range that is not inside its file.
  absl::Status Expect(const FileRange& range);

  // Copies the next `size` expected bytes to `to`, at `offset`. It waits for the disk, and for
  // `stream` once that is a whole ring behind; it returns when the last copy is queued. Bytes from
  // a failed read are never copied. After an error, every later upload gives the same one.
  absl::Status Upload(const Buffer& to, Bytes offset, Bytes size, const Stream& stream);

  // Whether every read so far went round the page cache.
  bool bypassed_cache() const { return bypassed_cache_; }

 private:
  struct Slot {
    HostBuffer buffer;
    std::shared_ptr<File> file;
    // The part of the buffer that is wanted and not yet copied.
    Bytes begin;
    Bytes end;
    Point read;
    // Belongs to the reading thread until `read` is complete.
    absl::Status status;
  };

  absl::Status CopyOut(const Buffer& to, Bytes offset, Bytes size, const Stream& stream);
  absl::Status ReadAhead();
  absl::Status StartRead(Slot& slot);
  absl::StatusOr<std::shared_ptr<File>> OpenCached(const std::shared_ptr<const FileInfo>& info);

  const std::shared_ptr<SyncManager> sync_;
  const HostTimeline timeline_;
  std::vector<Slot> ring_;
  // Counts of slots, which index the ring modulo its size.
  size_t started_ = 0;
  size_t emptied_ = 0;
  std::deque<FileRange> unread_;
  // Expected and not yet uploaded, whether read or not.
  Bytes expected_;
  absl::flat_hash_map<std::shared_ptr<const FileInfo>, std::shared_ptr<File>> open_files_;
  absl::Status failure_;
  bool bypassed_cache_ = true;
  // Last, so that its reads end before the ring does.
  std::unique_ptr<IoQueue> io_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_FILE_UPLOADER_H_
