// Device memory that orders the work on it and frees itself when that is safe.
//
//   Blob weights(pool, copy_stream, 64_MiB, "weights");
//   TG_RETURN_IF_ERROR(Copy(weights, host_weights, copy_stream));
//   TG_ASSIGN_OR_RETURN(ReadView view, weights.Read(compute));  // Waits, on the device.
//   LaunchKernel(view.data(), compute.native());
//
// A blob is a shared handle. Opening or closing a view takes one short lock, and opening makes a
// driver call only if a wait is needed. Buffer describes views, sharing and threads.

#ifndef TIDEGATE_MEMORY_BLOB_H_
#define TIDEGATE_MEMORY_BLOB_H_

#include <memory>
#include <source_location>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/buffer.h"
#include "tidegate/memory/pool.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

class Blob : public Buffer {
 public:
  // An empty blob, which never allocates.
  Blob() = default;

  // Takes memory from the pool when the first view opens. If the budget is full, that defragments,
  // waits and evicts before it fails.
  Blob(const Pool& pool, const Stream& stream, Bytes size, std::string label = {});

  // A blob over someone else's memory on `stream`'s device, whose contents are ready after the work
  // submitted to `stream` so far. `deleter`, if any, runs when the blob is gone and all work on it
  // is complete. After an error the memory is still the caller's.
  static absl::StatusOr<Blob> Wrap(std::shared_ptr<SyncManager> sync, const Stream& stream,
                                   void* data, Bytes size, SyncManager::Release deleter = nullptr,
                                   std::string label = {});

  // The same bytes for use on another stream, which may be on another device. It allocates nothing
  // and waits for nothing until a view opens.
  absl::StatusOr<Blob> Borrow(const Stream& stream) const;

  // Returns a handle to the same bytes that keeps `owner` alive in place of them, as shared_ptr's
  // aliasing constructor does. `owner` must hold a copy of this blob. Unlike a deleter, it is let
  // go as soon as the last such handle or view is gone, even if work is still queued.
  Blob Alias(const std::shared_ptr<void>& owner) const {
    return Blob(std::shared_ptr<internal::BufferState>(owner, state().get()), stream_);
  }

  // The stream that Read() and Write() use when given none.
  const Stream& stream() const { return stream_; }

  using Buffer::Read;
  using Buffer::Write;
  absl::StatusOr<ReadView> Read(
      std::source_location where = std::source_location::current()) const {
    return Read(stream_, where);
  }
  absl::StatusOr<WriteView> Write(
      std::source_location where = std::source_location::current()) const {
    return Write(stream_, where);
  }

 private:
  Blob(std::shared_ptr<internal::BufferState> state, const Stream& stream)
      : Buffer(std::move(state)), stream_(stream) {}

  Stream stream_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_BLOB_H_
