// Copies device memory that the caller owns to homes and back, beside compute.
//
//   TG_ASSIGN_OR_RETURN(SwapSlot slot, space.NewSlot("activation", size));
//   TG_RETURN_IF_ERROR(slot.Store({.memory = block, .after = {compute}}));
//   ...
//   TG_RETURN_IF_ERROR(slot.Wait(compute));  // The block may now be freed on that stream.
//
// It is an Offloader's homes and transfers without its planner, for a framework's allocator that
// decides by itself what leaves the device and when. Homes are reused, since making one on a disk
// costs more than a small transfer does. Both classes are handles, and thread-safe.

#ifndef TIDEGATE_OFFLOAD_SWAP_SPACE_H_
#define TIDEGATE_OFFLOAD_SWAP_SPACE_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate {

namespace internal {
class SlotState;
class SwapChannel;
}  // namespace internal

// Some of a slot's bytes, and the device memory that is copied to or from them.
struct SwapCopy {
  // Where the bytes start in the slot.
  Bytes offset;
  std::span<std::byte> memory;
  // Whether the rest of the last page of `memory` is unused. The disk can then read and write
  // memory that starts on a page with no staging.
  bool padded = false;
  // The copy follows the work that has been submitted to these so far.
  absl::InlinedVector<Stream, 2> after;
};

// The home of one buffer. Its copies run in the order of the calls.
class SwapSlot {
 public:
  // Both return once the copy has begun. Keep its memory alive until after Wait().
  // A full disk shows in Store() itself. A slot with no contents, or with those of a
  // file, must first be stored whole.
  absl::Status Load(const SwapCopy& copy) const;
  absl::Status Store(const SwapCopy& copy) const;

  // Makes the stream's future work, or with none the caller, follow the slot's copies. The caller
  // itself waits for those with files and pageable memory. Their error is returned until the next
  // copy begins.
  absl::Status Wait(const std::optional<Stream>& stream) const;
  // Whether Wait() for a stream would return without blocking the caller.
  absl::StatusOr<bool> Query() const;

  // Where the device is the host, ordinary code can read and write the slot at this address, which
  // only a Store() of all of it changes. It is null on a GPU, and while the slot has no contents.
  std::byte* address() const;
  // Makes what was written there the contents, and takes the pages out of the process's memory.
  // Returns whether anything was written, in which case it has also waited for the slot's copies.
  absl::StatusOr<bool> TakeWrites() const;

 private:
  friend class SwapSpace;

  explicit SwapSlot(std::shared_ptr<internal::SlotState> state) : state_(std::move(state)) {}

  std::shared_ptr<internal::SlotState> state_;
};

struct SwapStats {
  // What the homes and the staging take, whether in use or kept for reuse.
  Bytes in_memory;
  Bytes spilled;
  // The first pass and all later ones, and how long Wait() held compute up in them.
  PassTimes first;
  PassTimes steady;
};

class SwapSpace {
 public:
  // On the runtime's own device, which must outlive the space and its slots. Homes are in memory up
  // to the limit of `homes`, pinned on a GPU, and then in its spill file.
  static absl::StatusOr<SwapSpace> Create(Runtime& runtime, const MappedHomes& homes);

  // It has no contents, and takes no room, until it is stored. The size cannot be zero.
  absl::StatusOr<SwapSlot> NewSlot(std::string name, Bytes size) const;
  // The file is never written: the first Store() gives the slot another home.
  absl::StatusOr<SwapSlot> NewSlot(std::string name, const FileRange& contents) const;

  // Ends a pass, if one has begun, and begins the next. `stream` is the one that computes.
  void NextPass(const std::optional<Stream>& stream) const;
  // Frees the homes that are kept for reuse.
  void Trim() const;
  SwapStats stats() const;

 private:
  explicit SwapSpace(std::shared_ptr<internal::SwapChannel> channel)
      : channel_(std::move(channel)) {}

  std::shared_ptr<internal::SwapChannel> channel_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_SWAP_SPACE_H_
