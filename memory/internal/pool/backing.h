// Where an allocator gets memory from the system. It either maps granules on demand into one
// reserved address range, or, where mapping is not possible, allocates separate segments.
//
// The const methods are thread-safe, except for extents(). That and the others may be called by one
// thread at a time.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_BACKING_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_BACKING_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/warning.h"
#include "tidegate/device/backend.h"
#include "tidegate/memory/internal/pool/extents.h"
#include "tidegate/memory/pool_options.h"

namespace tidegate::internal {

class Backing {
 public:
  struct Traits {
    // The name to use in messages, such as "cuda:0" or "the pinned arena".
    std::string name;
    // Unset for host memory.
    std::optional<int> device;
    bool host_accessible = false;
    // The alignment of every block: a power of two, at least 64 bytes.
    Bytes alignment;
    // Every mapping or segment is a multiple of it.
    Bytes granule;
    Bytes capacity;
    // Blocks up to this size are kept apart from larger ones, if memory is mapped on demand.
    Bytes small_size;
    bool has_extents = false;
  };

  // Maps on demand if the device can and an address range is to be had; otherwise, segments.
  static absl::StatusOr<std::unique_ptr<Backing>> ForDevice(Backend& backend, int device,
                                                            const PoolOptions& options);
  // Allocates host memory in segments of up to `chunk`, unless one request is larger.
  static std::unique_ptr<Backing> ForHost(Backend& backend, Bytes chunk, bool pin,
                                          WarningSink warn);

  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  // REQUIRES: all memory has been given back.
  virtual ~Backing() = default;

  const Traits& traits() const { return traits_; }

  // Reserves the addresses to map into, which initialises a GPU. The result is empty if memory
  // comes in segments. It must have succeeded, once, before any Allocate() or Map().
  virtual absl::StatusOr<std::span<std::byte>> Reserve() { return std::span<std::byte>(); }

  // Returns the size of segment to allocate for a request of `size`, when the allocator already has
  // `reserved` bytes.
  virtual Bytes PreferredSegment(Bytes size, Bytes /*reserved*/) const {
    return RoundUp(size, traits_.granule);
  }

  // Gets a segment.
  virtual absl::StatusOr<std::byte*> Allocate(Bytes size) = 0;
  // Maps a run of the reserved addresses. `blocks`, which may reach beyond it, can get extents.
  virtual absl::Status Map(std::span<std::byte> /*run*/, const Ranges& /*blocks*/) {
    return absl::UnimplementedError("this memory comes in segments");
  }
  // REQUIRES: all work on the memory is complete, and the range cuts no extent.
  virtual absl::Status GiveBack(std::byte* address, Bytes size) = 0;

  // Read it only where Map() and GiveBack() could be called.
  const Extents& extents() const { return extents_; }
  virtual Bytes pinned() const { return {}; }

 protected:
  explicit Backing(Traits traits) : traits_(std::move(traits)) {}
  Extents& mutable_extents() { return extents_; }

 private:
  const Traits traits_;
  Extents extents_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_BACKING_H_
