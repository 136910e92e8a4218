#include "tidegate/device/cuda/internal/address_space.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {
namespace {

CUmemAccessDesc AccessFor(CUdevice device) {
  return {.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device},
          .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

}  // namespace

CudaAddressSpace::CudaAddressSpace(CudaContext& context, Bytes granule,
                                   std::vector<CUmemAllocationProp> choices)
    : context_(context),
      driver_(context.driver()),
      granule_(granule),
      choices_(std::move(choices)),
      access_{AccessFor(context.device())} {}

template <typename Work>
absl::Status CudaAddressSpace::WithRange(const std::byte* address, Bytes size, Work work) {
  if (size == 0_B || size % granule_ != 0_B || Bytes(ToDevicePointer(address)) % granule_ != 0_B) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s: %d bytes at %p are not whole granules of %v", context_.name(),
                        size.count(), address, granule_));
  }
  return context_.EnterRelaxed([&] {
    const MutexLock lock(mutex_);
    return work();
  });
}

absl::StatusOr<std::byte*> CudaAddressSpace::Reserve(Bytes size) {
  CUdeviceptr address = 0;
  TG_RETURN_IF_ERROR(WithRange(nullptr, size, [&] {
    return context_.Call(driver_.MemAddressReserve, &address, size.count(), granule_.count(), 0, 0);
  }));
  return FromDevicePointer(address);
}

absl::Status CudaAddressSpace::Unreserve(std::byte* address, Bytes size) {
  return WithRange(address, size, [&] {
    mutex_.AssertHeld();
    if (AnyMapped(ToDevicePointer(address), size)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: part of the range at %p is still mapped. Unmap it first", context_.name(), address));
    }
    return context_.Call(driver_.MemAddressFree, ToDevicePointer(address), size.count());
  });
}

absl::Status CudaAddressSpace::MapPieces(std::byte* address, Bytes size, Bytes piece) {
  return WithRange(address, size, [&] {
    mutex_.AssertHeld();
    const CUdeviceptr begin = ToDevicePointer(address);
    if (AnyMapped(begin, size)) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: part of the %v at %p is already mapped", context_.name(), size, address));
    }
    // A driver may refuse a flag at any step: under WSL, some do so only when access is set.
    absl::Status status;
    for (auto choice = choices_.begin(); choice != choices_.end(); ++choice) {
      status = TryMap(begin, size, piece, *choice);
      if (status.ok()) {
        choices_.erase(choices_.begin(), choice);
        return status;
      }
      if (absl::IsResourceExhausted(status) || absl::IsAborted(status)) break;
    }
    return WithContext(status, absl::StrFormat("cannot map %v", size));
  });
}

absl::Status CudaAddressSpace::Unmap(std::byte* address, Bytes size) {
  return WithRange(address, size, [&] {
    mutex_.AssertHeld();
    const CUdeviceptr begin = ToDevicePointer(address);
    const CUdeviceptr end = begin + size.count();
    for (const CUdeviceptr edge : {begin, end}) {
      if (const CUdeviceptr cut = MappingAcross(edge); cut != 0) {
        return absl::InvalidArgumentError(
            absl::StrFormat("%s: the %v at %p cuts the extent of %v at %#x. Unmap it whole",
                            context_.name(), size, address, mapped_.at(cut), cut));
      }
    }
    for (CUdeviceptr at = begin; at != end; at += mapped_.at(at).count()) {
      if (!mapped_.contains(at)) {
        return absl::InvalidArgumentError(absl::StrFormat("%s: part of the %v at %p is not mapped",
                                                          context_.name(), size, address));
      }
    }
    for (CUdeviceptr at = begin; at != end;) {
      const Bytes piece = mapped_.at(at);
      if (absl::Status status = UnmapPiece(at); !status.ok()) {
        // A partial unmap cannot be undone. Any error but kAborted promises that the call had no
        // effect, so the device is marked as failed.
        return at == begin ? status : context_.Fail(status.message());
      }
      at += piece.count();
    }
    return absl::OkStatus();
  });
}

absl::Status CudaAddressSpace::ShareWith(CUdevice peer) {
  return context_.EnterRelaxed([&] {
    const MutexLock lock(mutex_);
    if (std::ranges::any_of(access_, [&](const auto& has) { return has.location.id == peer; })) {
      return absl::OkStatus();
    }
    const CUmemAccessDesc access = AccessFor(peer);
    for (const auto& [at, size] : mapped_) {
      TG_RETURN_IF_ERROR(context_.Call(driver_.MemSetAccess, at, size.count(), &access, 1));
    }
    access_.push_back(access);
    return absl::OkStatus();
  });
}

CUdeviceptr CudaAddressSpace::MappingAcross(CUdeviceptr edge) const {
  const auto after = mapped_.lower_bound(edge);
  if (after == mapped_.begin()) return 0;
  const auto& [start, size] = *std::prev(after);
  return start + size.count() > edge ? start : 0;
}

bool CudaAddressSpace::AnyMapped(CUdeviceptr begin, Bytes size) const {
  return MappingAcross(begin) != 0 ||
         mapped_.lower_bound(begin) != mapped_.lower_bound(begin + size.count());
}

absl::Status CudaAddressSpace::TryMap(CUdeviceptr begin, Bytes size, Bytes piece,
                                      const CUmemAllocationProp& memory) {
  const CUdeviceptr end = begin + size.count();
  absl::Status status;
  for (CUdeviceptr at = begin; at < end && status.ok(); at += piece.count()) {
    status = MapPiece(at, piece, memory);
  }
  if (status.ok()) {
    status =
        context_.Call(driver_.MemSetAccess, begin, size.count(), access_.data(), access_.size());
  }
  if (status.ok()) return status;
  for (CUdeviceptr at = begin; at < end && mapped_.contains(at); at += piece.count()) {
    if (const absl::Status undone = UnmapPiece(at); !undone.ok()) {
      return context_.Fail(undone.message());
    }
  }
  return status;
}

absl::Status CudaAddressSpace::MapPiece(CUdeviceptr address, Bytes size,
                                        const CUmemAllocationProp& memory) {
  CUmemGenericAllocationHandle handle = 0;
  TG_RETURN_IF_ERROR(context_.Call(driver_.MemCreate, &handle, size.count(), &memory, 0));
  absl::Status status = context_.Call(driver_.MemMap, address, size.count(), 0, handle, 0);
  if (status.ok()) mapped_[address] = size;
  // Once the handle is released only the mapping keeps the memory alive, so unmapping frees it.
  status.Update(context_.Call(driver_.MemRelease, handle));
  return status;
}

absl::Status CudaAddressSpace::UnmapPiece(CUdeviceptr address) {
  TG_RETURN_IF_ERROR(context_.Call(driver_.MemUnmap, address, mapped_.at(address).count()));
  mapped_.erase(address);
  return absl::OkStatus();
}

}  // namespace tidegate::internal
