// The host's copy of a paused pool's contents.
//
// The bytes are packed into chunks, so that a chunk can go back to the system once its blocks have
// been freed. The chunks are pageable: each is copied once in each direction, which does not pay
// for pinning it. Thread-compatible.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_SAVED_CONTENTS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_SAVED_CONTENTS_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/extents.h"

namespace tidegate::internal {

class SavedContents {
 public:
  // `backend` must outlive it.
  SavedContents(Backend& backend, Bytes chunk);
  // REQUIRES: its copies are complete.
  ~SavedContents() { KeepOnly({}); }

  // Submits the copies to the host. After an error some of them may have been submitted.
  absl::Status Save(const Ranges& ranges, StreamHandle stream);
  // Submits the copies back of whatever was saved of `ranges`.
  absl::Status Restore(const Ranges& ranges, StreamHandle stream);
  // Drops the chunks that hold nothing of `ranges`. REQUIRES: its copies are complete.
  void KeepOnly(const Ranges& ranges);

  // The bytes that the chunks hold.
  Bytes size() const;

 private:
  struct Chunk {
    // The parts of device memory whose bytes lie one after another in `host`.
    Ranges parts;
    Bytes size;
    std::byte* host = nullptr;
  };

  Bytes InPages(Bytes size) const { return RoundUp(size, host_->traits().granule); }

  Backend& backend_;
  const Bytes chunk_size_;
  const std::unique_ptr<Backing> host_;
  std::vector<Chunk> chunks_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_SAVED_CONTENTS_H_
