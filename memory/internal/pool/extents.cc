#include "tidegate/memory/internal/pool/extents.h"

#include <algorithm>
#include <cstdint>

namespace tidegate::internal {

Ranges Extents::Plan(std::span<std::byte> run, const Ranges& blocks, Bytes granule, Bytes limit,
                     Bytes capacity) const {
  // Each extent has from `usual` granules to under twice as many, unless its block is smaller.
  const uint64_t unit = granule.count();
  const uint64_t usual = std::min(32_MiB, capacity / 64).count() / unit;
  Ranges extents;
  if (limit != Bytes::Unlimited() || usual < 2) return extents;
  uint64_t allowed = Excess(capacity / 2, total_).count() / unit;
  for (const std::span<std::byte> block : blocks) {
    // The granules of the run that the block covers wholly.
    const ptrdiff_t offset = block.data() - run.data();
    const ptrdiff_t end = std::clamp<ptrdiff_t>(offset + std::ssize(block), 0, std::ssize(run));
    uint64_t first = (std::max<ptrdiff_t>(offset, 0) + unit - 1) / unit;
    const uint64_t last = end / unit;
    if (last < first + 2) continue;
    for (uint64_t left = std::max<uint64_t>((last - first) / usual, 1); left > 0; --left) {
      const uint64_t granules = (last - first) / left;
      if (granules > allowed) return extents;
      allowed -= granules;
      extents.push_back(run.subspan(first * unit, granules * unit));
      first += granules;
    }
  }
  return extents;
}

void Extents::Add(std::span<std::byte> extent) {
  starts_[extent.data() + extent.size()] = extent.data();
  total_ += Bytes(extent.size());
}

void Extents::Remove(std::span<std::byte> range) {
  auto extent = starts_.upper_bound(range.data());
  while (extent != starts_.end() && extent->first <= range.data() + range.size()) {
    total_ -= Bytes(extent->first - extent->second);
    extent = starts_.erase(extent);
  }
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
