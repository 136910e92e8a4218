// Copies and fills that order themselves, and keep both sides alive until they are complete.
//
// They return once the work is queued. Thread-safe.

#ifndef TIDEGATE_MEMORY_COPY_H_
#define TIDEGATE_MEMORY_COPY_H_

#include <cstddef>
#include <optional>
#include <source_location>

#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/buffer.h"
#include "tidegate/sync/stream.h"

namespace tidegate {

struct CopyRange {
  Bytes to_offset;
  Bytes from_offset;
  // Unset means all that follows `from_offset`.
  std::optional<Bytes> size;
};

// Copies between any two blobs or host buffers, and records an event so that a reader waits for no
// later work. A range that is out of bounds or overlaps itself is refused. A device cannot wait for
// a host timeline, so if a file read is still filling `from`, the caller waits for it.
absl::Status Copy(const Buffer& to, const Buffer& from, const Stream& stream,
                  const CopyRange& range = {},
                  std::source_location where = std::source_location::current());

absl::Status Fill(const Blob& to, std::byte value, const Stream& stream,
                  std::source_location where = std::source_location::current());

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_COPY_H_
