#include "tidegate/device/cuda/internal/address_space.h"

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/cuda/internal/errors.h"

namespace tidegate::internal {
namespace {

CUmemAllocationProp MemoryOn(CUdevice device) {
  return {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
          .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device}};
}

CUmemAccessDesc AccessFor(CUdevice device) {
  return {.location = MemoryOn(device).location, .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
}

}  // namespace

absl::StatusOr<std::optional<Bytes>> QueryCudaGranularity(const CudaDriver& driver,
                                                          CUdevice device) {
  int supported = 0;
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.DeviceGetAttribute, &supported,
                              CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device));
  if (supported == 0 || !driver.has_mapping_functions) return std::nullopt;
  size_t granularity = 0;
  const CUmemAllocationProp memory = MemoryOn(device);
  TG_RETURN_IF_ERROR(CallCuda(driver, driver.MemGetAllocationGranularity, &granularity, &memory,
                              CU_MEM_ALLOC_GRANULARITY_MINIMUM));
  return Bytes(granularity);
}

CudaAddressSpace::CudaAddressSpace(CudaContext& context, Bytes granule)
    : context_(context),
      driver_(context.driver()),
      granule_(granule),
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
    if (MappedWithin(address, size) != 0_B) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: part of the range at %p is still mapped. Unmap it first", context_.name(), address));
    }
    return context_.Call(driver_.MemAddressFree, ToDevicePointer(address), size.count());
  });
}

absl::Status CudaAddressSpace::Map(std::byte* address, Bytes size) {
  return WithRange(address, size, [&] {
    mutex_.AssertHeld();
    if (MappedWithin(address, size) != 0_B) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s: part of the %v at %p is already mapped", context_.name(), size, address));
    }
    const CUdeviceptr begin = ToDevicePointer(address);
    const CUdeviceptr end = begin + size.count();
    absl::Status status;
    for (CUdeviceptr at = begin; at < end && status.ok(); at += granule_.count()) {
      status = MapGranule(at);
    }
    if (status.ok()) {
      status =
          context_.Call(driver_.MemSetAccess, begin, size.count(), access_.data(), access_.size());
    }
    if (status.ok()) return status;
    for (CUdeviceptr at = begin; at < end && mapped_.contains(at); at += granule_.count()) {
      if (const absl::Status undone = UnmapGranule(at); !undone.ok()) {
        return context_.Fail(undone.message());
      }
    }
    return WithContext(status, absl::StrFormat("cannot map %v", size));
  });
}

absl::Status CudaAddressSpace::Unmap(std::byte* address, Bytes size) {
  return WithRange(address, size, [&] {
    mutex_.AssertHeld();
    if (MappedWithin(address, size) != size) {
      return absl::InvalidArgumentError(absl::StrFormat("%s: part of the %v at %p is not mapped",
                                                        context_.name(), size, address));
    }
    for (Bytes done; done < size; done += granule_) {
      if (absl::Status status = UnmapGranule(ToDevicePointer(address) + done.count());
          !status.ok()) {
        // A partial unmap cannot be undone. Any error but kAborted promises that the call had no
        // effect, so the device is marked as failed.
        return done == 0_B ? status : context_.Fail(status.message());
      }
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
    for (const CUdeviceptr at : mapped_) {
      TG_RETURN_IF_ERROR(context_.Call(driver_.MemSetAccess, at, granule_.count(), &access, 1));
    }
    access_.push_back(access);
    return absl::OkStatus();
  });
}

Bytes CudaAddressSpace::MappedWithin(const std::byte* address, Bytes size) const {
  const CUdeviceptr begin = ToDevicePointer(address);
  return granule_ *
         std::distance(mapped_.lower_bound(begin), mapped_.lower_bound(begin + size.count()));
}

absl::Status CudaAddressSpace::MapGranule(CUdeviceptr address) {
  const CUmemAllocationProp memory = MemoryOn(context_.device());
  CUmemGenericAllocationHandle handle = 0;
  TG_RETURN_IF_ERROR(context_.Call(driver_.MemCreate, &handle, granule_.count(), &memory, 0));
  absl::Status status = context_.Call(driver_.MemMap, address, granule_.count(), 0, handle, 0);
  if (status.ok()) mapped_.insert(address);
  // Once the handle is released only the mapping keeps the memory alive, so unmapping frees it.
  status.Update(context_.Call(driver_.MemRelease, handle));
  return status;
}

absl::Status CudaAddressSpace::UnmapGranule(CUdeviceptr address) {
  TG_RETURN_IF_ERROR(context_.Call(driver_.MemUnmap, address, granule_.count()));
  mapped_.erase(address);
  return absl::OkStatus();
}

}  // namespace tidegate::internal
