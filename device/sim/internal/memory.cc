#include "tidegate/device/sim/internal/memory.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/sim/options.h"

namespace tidegate::internal {
namespace {

Bytes OffsetOf(const std::byte* address) { return Bytes(reinterpret_cast<uintptr_t>(address)); }

void Poison(std::byte* address, Bytes size) {
  std::memset(address, std::to_integer<int>(kSimPoison), size.count());
}

}  // namespace

absl::Status SimMemory::BadRange(const std::byte* address, Bytes size, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the range of %v at %p %s", size, address, problem));
}

absl::Status SimMemory::CheckWholeUnits(const std::byte* address, Bytes size, Bytes unit) {
  if (size > 0_B && size % unit == 0_B && OffsetOf(address) % unit == 0_B) return absl::OkStatus();
  return BadRange(address, size, absl::StrFormat("is not one or more whole units of %v", unit));
}

absl::StatusOr<std::byte*> SimMemory::Allocate(Bytes size) {
  if (size == 0_B) return absl::InvalidArgumentError("cannot allocate 0 bytes: ask for 1 or more");
  TG_RETURN_IF_ERROR(CheckRoomFor(size));
  // A pool splits blocks at granule boundaries. Aligning to a granule puts those in the same places
  // in every run.
  const Bytes alignment = size < granule_ ? 256_B : granule_;
  TG_ASSIGN_OR_RETURN(std::byte* const address, Add(allocations_, size, alignment));
  Poison(address, size);
  used_ += size;
  return address;
}

absl::Status SimMemory::Free(std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(Remove(allocations_, address, size));
  Poison(address, size);
  used_ -= size;
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> SimMemory::Reserve(Bytes size) {
  TG_RETURN_IF_ERROR(CheckWholeUnits(nullptr, size, granule_));
  TG_ASSIGN_OR_RETURN(std::byte* const address, Add(reservations_, size, granule_));
  reservations_[address].mapped.resize(size / granule_);
  reserved_ += size;
  return address;
}

absl::Status SimMemory::Unreserve(std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(Remove(reservations_, address, size));
  reserved_ -= size;
  return absl::OkStatus();
}

absl::Status SimMemory::MapExtent(std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(Map(address, size));
  extents_[OffsetOf(address).count()] = size;
  return absl::OkStatus();
}

absl::Status SimMemory::Unmap(std::byte* address, Bytes size) {
  const uintptr_t begin = OffsetOf(address).count();
  const uintptr_t end = begin + size.count();
  for (const uintptr_t edge : {begin, end}) {
    const auto after = extents_.lower_bound(edge);
    if (after == extents_.begin()) continue;
    if (const auto& [start, length] = *std::prev(after); start + length.count() > edge) {
      return BadRange(
          address, size,
          absl::StrFormat("cuts the extent of %v at %#x. Unmap it whole", length, start));
    }
  }
  TG_RETURN_IF_ERROR(SetMapped(address, size, false));
  extents_.erase(extents_.lower_bound(begin), extents_.lower_bound(end));
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> SimMemory::Add(Regions& regions, Bytes size, Bytes alignment) {
  void* const memory =
      size > Bytes::Unlimited()
          ? nullptr
          : std::aligned_alloc(alignment.count(), RoundUp(size, alignment).count());
  if (memory == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("the heap has no room for %v. Lower SimOptions::memory.", size));
  }
  auto* const address = static_cast<std::byte*>(memory);
  Region& region = regions[address];
  region.memory.reset(address);
  region.size = size;
  return address;
}

absl::Status SimMemory::Remove(Regions& regions, std::byte* address, Bytes size) {
  const auto found = regions.find(address);
  if (found == regions.end() || found->second.size != size) {
    return BadRange(address, size, "is not one that this device handed out");
  }
  const std::vector<bool>& mapped = found->second.mapped;
  if (std::find(mapped.begin(), mapped.end(), true) != mapped.end()) {
    return BadRange(address, size, "must be unmapped first");
  }
  quarantine_.push_back(std::move(regions.extract(found).mapped()));
  return absl::OkStatus();
}

absl::Status SimMemory::SetMapped(std::byte* address, Bytes size, bool mapped) {
  TG_RETURN_IF_ERROR(CheckWholeUnits(address, size, granule_));
  const auto found = reservations_.lower_bound(address);
  if (found == reservations_.end() || size > found->second.size ||
      OffsetOf(address) - OffsetOf(found->first) > found->second.size - size) {
    return BadRange(address, size, "is not inside one that this device reserved");
  }
  const auto first = found->second.mapped.begin() + Bytes(address - found->first) / granule_;
  const auto last = first + size / granule_;
  if (std::find(first, last, mapped) != last) {
    return BadRange(address, size, mapped ? "is already mapped" : "is not all mapped");
  }
  if (mapped) TG_RETURN_IF_ERROR(CheckRoomFor(size));
  std::fill(first, last, mapped);
  Poison(address, size);
  used_ = mapped ? used_ + size : used_ - size;
  return absl::OkStatus();
}

absl::Status SimMemory::CheckRoomFor(Bytes size) const {
  if (size <= capacity_ - used_) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the simulated device has no room for %v: %v of its %v is in use", size, used_, capacity_));
}

}  // namespace tidegate::internal
