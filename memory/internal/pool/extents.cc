#include "tidegate/memory/internal/pool/extents.h"

#include <algorithm>
#include <cstdint>

namespace tidegate::internal {

Ranges Extents::Plan(std::span<std::byte> run, const Ranges& blocks, Bytes granule, Bytes limit,
                     Bytes capacity) {
  // Smaller blocks reuse an extent later, and any of them keeps all of it mapped. So an extent is a
  // small part of what the pool may have. Each has from `usual` granules to under twice as many.
  const uint64_t unit = granule.count();
  const uint64_t usual = std::min({32_MiB, limit / 256, capacity / 64}).count() / unit;
  Ranges extents;
  if (usual < 2) return extents;
  for (const std::span<std::byte> block : blocks) {
    // The granules of the run that the block covers wholly.
    const ptrdiff_t offset = block.data() - run.data();
    const ptrdiff_t end = std::clamp<ptrdiff_t>(offset + std::ssize(block), 0, std::ssize(run));
    uint64_t first = (std::max<ptrdiff_t>(offset, 0) + unit - 1) / unit;
    const uint64_t last = end / unit;
    if (last < first + 2) continue;
    for (uint64_t left = std::max<uint64_t>((last - first) / usual, 1); left > 0; --left) {
      const uint64_t granules = (last - first) / left;
      extents.push_back(run.subspan(first * unit, granules * unit));
      first += granules;
    }
  }
  return extents;
}

void Extents::Add(std::span<std::byte> extent) {
  starts_[extent.data() + extent.size()] = extent.data();
}

void Extents::Remove(std::span<std::byte> range) {
  starts_.erase(starts_.upper_bound(range.data()),
                starts_.upper_bound(range.data() + range.size()));
}

std::byte* Extents::RoundDown(std::byte* address) const {
  const auto next = starts_.upper_bound(address);
  return next != starts_.end() ? std::min(address, next->second) : address;
}

std::byte* Extents::RoundUp(std::byte* address) const {
  const auto next = starts_.upper_bound(address);
  return next != starts_.end() && next->second < address ? next->first : address;
}

}  // namespace tidegate::internal
