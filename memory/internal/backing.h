// Where an allocator's memory comes from: granules mapped into one address range, or segments.
//
// Only pinned() may be called from two threads at once.

#ifndef TIDEGATE_MEMORY_INTERNAL_BACKING_H_
#define TIDEGATE_MEMORY_INTERNAL_BACKING_H_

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
#include "tidegate/memory/pool_options.h"

namespace tidegate::internal {

class Backing {
 public:
  struct Traits {
    // For messages: "cuda:0", "the pinned arena".
    std::string name;
    // Unset for host memory.
    std::optional<int> device;
    bool host_accessible = false;
    // Of every block: a power of two, at least 64 bytes.
    Bytes alignment;
    // Every mapping or segment is a multiple of it.
    Bytes granule;
    Bytes capacity;
    // Blocks up to this size are kept apart from the others, if it maps on demand.
    Bytes small_size;
  };

  // Maps on demand if the device can and an address range is to be had; otherwise, segments.
  static absl::StatusOr<std::unique_ptr<Backing>> ForDevice(Backend& backend, int device,
                                                            const PoolOptions& options);
  // Segments of up to `chunk`, unless one request is larger.
  static std::unique_ptr<Backing> ForHost(Backend& backend, Bytes chunk, bool pin,
                                          WarningSink warn);

  Backing(const Backing&) = delete;
  Backing& operator=(const Backing&) = delete;
  // REQUIRES: all memory has been given back.
  virtual ~Backing() = default;

  const Traits& traits() const { return traits_; }

  // Reserves the addresses to map into, which starts a GPU. Empty if memory comes in segments.
  // Call it until it has succeeded once, before any Obtain().
  virtual absl::StatusOr<std::span<std::byte>> Reserve() { return std::span<std::byte>(); }

  // The segment worth getting for a request of `size`, when `held` is already there.
  virtual Bytes PreferredSegment(Bytes size, Bytes /*held*/) const {
    return RoundUp(size, traits_.granule);
  }

  // Maps at `address`, or gets a segment if that is null. Returns where the memory is.
  virtual absl::StatusOr<std::byte*> Obtain(std::byte* address, Bytes size) = 0;
  // REQUIRES: all work on the memory is complete.
  virtual absl::Status GiveBack(std::byte* address, Bytes size) = 0;

  virtual Bytes pinned() const { return {}; }

 protected:
  explicit Backing(Traits traits) : traits_(std::move(traits)) {}

 private:
  const Traits traits_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_BACKING_H_
