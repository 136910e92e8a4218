// The runs of granules that are mapped as one physical allocation each.
//
// On a GPU each physical allocation takes three driver calls, so a large block is mapped in a few
// extents instead of many granules. Small blocks, and the granules that blocks share, are mapped
// one at a time.
//
// An extent can only be given back whole, so a small block that reused one would keep all of it
// mapped. An extent therefore serves only the block that it was mapped for. Once that is freed the
// extent is "spent", and is unmapped before its addresses are used again. Thread-compatible.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_EXTENTS_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_EXTENTS_H_

#include <cstddef>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "tidegate/base/bytes.h"

namespace tidegate::internal {

// Ranges of device memory that do not overlap, in order of address.
using Ranges = std::vector<std::span<std::byte>>;

class Extents {
 public:
  // The size from which a block gets extents, on a device with this much memory.
  static Bytes LeastBlock(Bytes granule, Bytes capacity);
  // Chooses the extents with which to map `run` for `blocks`.
  static Ranges Plan(std::span<std::byte> run, const Ranges& blocks, Bytes granule, Bytes capacity);

  void Add(std::span<std::byte> extent);
  // Forgets the extents in the range.
  void Remove(std::span<std::byte> range);

  bool Overlap(std::byte* begin, const std::byte* end) const;
  // If `address` is inside an extent, these return its start or its end. Otherwise `address`.
  std::byte* RoundDown(std::byte* address) const;
  std::byte* RoundUp(std::byte* address) const;

 private:
  // The start of each extent, by its end.
  absl::btree_map<std::byte*, std::byte*> starts_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_EXTENTS_H_
