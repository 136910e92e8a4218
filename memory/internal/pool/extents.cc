#include "tidegate/memory/internal/pool/extents.h"

#include <algorithm>
#include <cstdint>

namespace tidegate::internal {

namespace {

// Each extent has from this many granules to under twice as many, unless its block is smaller.
uint64_t UsualGranules(Bytes granule, Bytes capacity) {
  return std::max<uint64_t>(std::min(32_MiB, capacity / 64).count() / granule.count(), 4);
}

}  // namespace

Bytes Extents::LeastBlock(Bytes granule, Bytes capacity) {
  return UsualGranules(granule, capacity) / 2 * granule;
}

Ranges Extents::Plan(std::span<std::byte> run, const Ranges& blocks, Bytes granule,
                     Bytes capacity) {
  const uint64_t unit = granule.count();
  const uint64_t usual = UsualGranules(granule, capacity);
  Ranges extents;
  for (const std::span<std::byte> block : blocks) {
    if (Bytes(block.size()) < LeastBlock(granule, capacity)) continue;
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

bool Extents::Overlap(std::byte* begin, const std::byte* end) const {
  const auto next = starts_.upper_bound(begin);
  return next != starts_.end() && next->second < end;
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
