#include "tidegate/device/host/internal/device_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kHugePage = 2_MiB;

Bytes OffsetOf(const std::byte* address) { return Bytes(reinterpret_cast<uintptr_t>(address)); }

absl::Status Refused(std::string_view verb, Bytes size, int error) {
  return absl::ResourceExhaustedError(
      absl::StrFormat("cannot %s %v of host memory: %s. Ask for less, or raise the limit on "
                      "address space (ulimit -v) or on mappings (vm.max_map_count).",
                      verb, size, std::generic_category().message(error)));
}

absl::Status BadRange(const std::byte* address, Bytes size, std::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrFormat("the range of %v at %p %s", size, address, problem));
}

// Maps anonymous memory, and asks the kernel to back it with huge pages. REQUIRES: `size` is whole
// pages.
absl::StatusOr<std::byte*> NewMapping(Bytes size, Bytes alignment, int protection) {
  if (size > Bytes::Unlimited()) return Refused("reserve", size, ENOMEM);
  if (size >= kHugePage) alignment = std::max(alignment, kHugePage);
  const Bytes slack = alignment - PageSize();
  void* const mapping = mmap(nullptr, (size + slack).count(), protection,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return Refused("reserve", size, errno);

  auto* const start = static_cast<std::byte*>(mapping);
  const Bytes head = RoundUp(OffsetOf(start), alignment) - OffsetOf(start);
  std::byte* const address = start + head.count();
  if (head > 0_B) munmap(start, head.count());
  if (head < slack) munmap(address + size.count(), (slack - head).count());
  // The result is ignored: a kernel without huge pages refuses, and small pages work too.
  madvise(address, size.count(), MADV_HUGEPAGE);
  return address;
}

// Undoes NewMapping() for one whole entry of `ranges`.
absl::Status DropMapping(std::map<std::byte*, Bytes>& ranges, std::byte* address, Bytes size) {
  const auto range = ranges.find(address);
  if (range == ranges.end() || range->second != size) {
    return BadRange(address, size, "is not one that this device handed out");
  }
  if (munmap(address, size.count()) != 0) return Refused("give back", size, errno);
  ranges.erase(range);
  return absl::OkStatus();
}

}  // namespace

Bytes PageSize() { return Bytes(sysconf(_SC_PAGESIZE)); }

absl::Status CheckWholeUnits(const std::byte* address, Bytes size, Bytes unit) {
  if (size > 0_B && size % unit == 0_B && OffsetOf(address) % unit == 0_B) return absl::OkStatus();
  return BadRange(address, size, absl::StrFormat("is not one or more whole units of %v", unit));
}

absl::StatusOr<std::byte*> DeviceMemory::Allocate(Bytes size) {
  if (size == 0_B) return absl::InvalidArgumentError("cannot allocate 0 bytes: ask for 1 or more");
  // If rounding a huge size up overflows, the size is kept as it is, and then refused.
  const Bytes pages = std::max(size, RoundUp(size, PageSize()));
  const MutexLock lock(mutex_);
  TG_RETURN_IF_ERROR(CheckRoomFor(pages));
  TG_ASSIGN_OR_RETURN(std::byte* const address,
                      NewMapping(pages, PageSize(), PROT_READ | PROT_WRITE));
  allocations_.emplace(address, pages);
  used_ += pages;
  return address;
}

absl::Status DeviceMemory::Free(std::byte* address, Bytes size) {
  const Bytes pages = RoundUp(size, PageSize());
  const MutexLock lock(mutex_);
  TG_RETURN_IF_ERROR(DropMapping(allocations_, address, pages));
  used_ -= pages;
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> DeviceMemory::Reserve(Bytes size) {
  TG_RETURN_IF_ERROR(CheckWholeUnits(nullptr, size, granule_));
  TG_ASSIGN_OR_RETURN(std::byte* const address, NewMapping(size, granule_, PROT_NONE));
  const MutexLock lock(mutex_);
  reservations_.emplace(address, size);
  return address;
}

absl::Status DeviceMemory::Unreserve(std::byte* address, Bytes size) {
  const MutexLock lock(mutex_);
  TG_RETURN_IF_ERROR(CheckReserved(address, size));
  if (MappedIn(address, size) > 0_B) return BadRange(address, size, "must be unmapped first");
  return DropMapping(reservations_, address, size);
}

absl::Status DeviceMemory::Map(std::byte* address, Bytes size) {
  const MutexLock lock(mutex_);
  TG_RETURN_IF_ERROR(CheckReserved(address, size));
  if (MappedIn(address, size) > 0_B) return BadRange(address, size, "is already mapped");
  TG_RETURN_IF_ERROR(CheckRoomFor(size));
  // The page faults come on first touch, so a stream's thread pays for them and the caller does
  // not.
  if (mprotect(address, size.count(), PROT_READ | PROT_WRITE) != 0) {
    return Refused("map", size, errno);
  }
  mapped_.emplace(address, address + size.count());
  used_ += size;
  return absl::OkStatus();
}

absl::Status DeviceMemory::Unmap(std::byte* address, Bytes size) {
  const MutexLock lock(mutex_);
  TG_RETURN_IF_ERROR(CheckReserved(address, size));
  if (MappedIn(address, size) != size) return BadRange(address, size, "is not all mapped");
  // A new mapping drops the pages even under mlockall(), where MADV_DONTNEED fails.
  if (mmap(address, size.count(), PROT_NONE,
           MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == MAP_FAILED) {
    return Refused("unmap", size, errno);
  }
  madvise(address, size.count(), MADV_HUGEPAGE);
  SplitAt(address);
  SplitAt(address + size.count());
  mapped_.erase(mapped_.lower_bound(address), mapped_.lower_bound(address + size.count()));
  used_ -= size;
  return absl::OkStatus();
}

absl::Status DeviceMemory::CheckRoomFor(Bytes size) const {
  if (size <= capacity_ - used_) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrFormat("the host device has no room for %v: %v of its %v is in use. Give some back, "
                      "or ask for less.",
                      size, used_, capacity_));
}

absl::Status DeviceMemory::CheckReserved(std::byte* address, Bytes size) const {
  TG_RETURN_IF_ERROR(CheckWholeUnits(address, size, granule_));
  if (const auto after = reservations_.upper_bound(address); after != reservations_.begin()) {
    const auto& [start, length] = *std::prev(after);
    if (size <= length && OffsetOf(address) - OffsetOf(start) <= length - size) {
      return absl::OkStatus();
    }
  }
  return BadRange(address, size, "is not inside one that this device reserved");
}

Bytes DeviceMemory::MappedIn(std::byte* address, Bytes size) const {
  std::byte* const end = address + size.count();
  Bytes mapped;
  for (auto after = mapped_.lower_bound(end); after != mapped_.begin();) {
    const auto& [first, last] = *--after;
    if (last <= address) break;
    mapped += Bytes(std::min(last, end) - std::max(first, address));
  }
  return mapped;
}

void DeviceMemory::SplitAt(std::byte* at) {
  const auto after = mapped_.lower_bound(at);
  if (after == mapped_.begin()) return;
  std::byte*& end = std::prev(after)->second;
  if (end > at) mapped_.emplace(at, std::exchange(end, at));
}

}  // namespace tidegate::internal
