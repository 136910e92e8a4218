// The runs of granules that are mapped as one physical allocation each.
//
// On a GPU each physical allocation takes three driver calls, so a large block is mapped in a few
// extents instead of many granules. An extent lies inside the block that it was mapped for, and so
// goes back with it whatever its neighbours do. Small blocks, and the granules that blocks share,
// are mapped one at a time.
//
// The price is that an extent can only be given back whole. Once smaller blocks reuse it, any one
// of them keeps all of it mapped. So a pool with a budget, which is promised to the granule, maps
// no extents, and any other pool fills at most half of its device with them. Thread-compatible.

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
  // Chooses the extents with which to map `run` for `blocks`. `limit` is the pool's budget and
  // `capacity` its device's memory.
  Ranges Plan(std::span<std::byte> run, const Ranges& blocks, Bytes granule, Bytes limit,
              Bytes capacity) const;

  void Add(std::span<std::byte> extent);
  // Forgets the extents in the range.
  void Remove(std::span<std::byte> range);

  // If `address` is inside an extent, these return its start or its end. Otherwise `address`.
  std::byte* RoundDown(std::byte* address) const;
  std::byte* RoundUp(std::byte* address) const;

 private:
  // The start of each extent, by its end.
  absl::btree_map<std::byte*, std::byte*> starts_;
  Bytes total_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_EXTENTS_H_
