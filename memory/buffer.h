// The base of Blob and HostBuffer: bytes that remember their last write and the reads since, so
// that each new use waits for exactly the work that it conflicts with.
//
// A buffer is a handle whose copies share the bytes. It may be dropped while work on them is still
// queued. Thread-safe, as a shared_ptr is.

#ifndef TIDEGATE_MEMORY_BUFFER_H_
#define TIDEGATE_MEMORY_BUFFER_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/view.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

class Buffer {
 public:
  Bytes size() const;
  bool empty() const { return size() == Bytes(); }
  std::string_view label() const;

  // Where the bytes are, or null before the first use. It neither allocates nor waits, so it is
  // for comparing and printing: work gets its pointer from a view.
  const std::byte* address() const;

  // Whether no other handle, borrow or open view shares the bytes.
  bool unique() const { return state_.use_count() <= 1; }

  // The fence after which the last write is finished.
  Fence ready() const;

  // Opens a view for work on `stream`, which waits for the last write and, to write, for the reads
  // since. It is an error to conflict with a view that is open on another stream or on the host,
  // where each thread counts as a stream.
  absl::StatusOr<ReadView> Read(const Stream& stream,
                                std::source_location where = std::source_location::current()) const;
  absl::StatusOr<WriteView> Write(
      const Stream& stream, std::source_location where = std::source_location::current()) const;

  // The same for the calling thread, which blocks until that work is complete. A blob allows it
  // only where the processor can reach the device's memory.
  absl::StatusOr<ReadView> ReadOnHost(
      std::source_location where = std::source_location::current()) const;
  absl::StatusOr<WriteView> WriteOnHost(
      std::source_location where = std::source_location::current()) const;

  // Makes `stream` wait for all uses of the bytes so far, and all later uses wait for the work on
  // `stream` so far. It orders as a write does, but the race checker sees no access.
  absl::Status Barrier(const Stream& stream) const;

  // The manager that orders the work on the bytes. Null for a default-constructed buffer.
  SyncManager* sync() const;

 protected:
  Buffer() = default;
  explicit Buffer(std::shared_ptr<internal::BufferState> state) : state_(std::move(state)) {}

  // Null if the buffer is empty.
  const std::shared_ptr<internal::BufferState>& state() const { return state_; }

 private:
  friend class internal::BufferState;

  std::shared_ptr<internal::BufferState> state_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_BUFFER_H_
