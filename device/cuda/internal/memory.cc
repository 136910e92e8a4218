// CudaBackend's device memory, peer access and pinned host memory.

#include <unistd.h>

#include <algorithm>
#include <cstddef>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/backend.h"

namespace tidegate::internal {

absl::StatusOr<std::byte*> CudaBackend::Allocate(int device, Bytes size) {
  if (size == 0_B) return absl::InvalidArgumentError("cannot allocate 0 bytes");
  CUdeviceptr address = 0;
  const absl::Status status = CallRelaxed(device, driver_.MemAlloc, &address, size.count());
  if (!status.ok()) return WithContext(status, absl::StrFormat("cannot allocate %v", size));
  return FromDevicePointer(address);
}

absl::Status CudaBackend::Free(int device, std::byte* address, Bytes /*size*/) {
  return CallRelaxed(device, driver_.MemFree, ToDevicePointer(address));
}

absl::StatusOr<CudaAddressSpace*> CudaBackend::FindAddressSpace(int device) {
  TG_ASSIGN_OR_RETURN(Device* const found, FindDevice(device));
  if (found->address_space.has_value()) return &*found->address_space;
  return absl::FailedPreconditionError(absl::StrFormat(
      "%s has no virtual memory management. Use Allocate() instead", found->info.name));
}

absl::StatusOr<std::byte*> CudaBackend::Reserve(int device, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaAddressSpace* const space, FindAddressSpace(device));
  return space->Reserve(size);
}

absl::Status CudaBackend::Unreserve(int device, std::byte* address, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaAddressSpace* const space, FindAddressSpace(device));
  return space->Unreserve(address, size);
}

absl::Status CudaBackend::Map(int device, std::byte* address, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaAddressSpace* const space, FindAddressSpace(device));
  return space->Map(address, size);
}

absl::Status CudaBackend::MapExtent(int device, std::byte* address, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaAddressSpace* const space, FindAddressSpace(device));
  return space->MapExtent(address, size);
}

absl::Status CudaBackend::Unmap(int device, std::byte* address, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaAddressSpace* const space, FindAddressSpace(device));
  return space->Unmap(address, size);
}

absl::Status CudaBackend::EnablePeerAccess(int device, int owner) {
  TG_ASSIGN_OR_RETURN(CudaContext* const user, FindContext(device));
  TG_ASSIGN_OR_RETURN(Device* const peer, FindDevice(owner));
  if (device == owner) return absl::OkStatus();
  TG_RETURN_IF_ERROR(user->EnterRelaxed([&] {
    int possible = 0;
    TG_RETURN_IF_ERROR(
        user->Call(driver_.DeviceCanAccessPeer, &possible, user->device(), peer->context.device()));
    if (possible == 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "%s cannot reach the memory of %s. Copy it instead", user->name(), peer->info.name));
    }
    TG_ASSIGN_OR_RETURN(CUcontext peer_context, peer->context.Get());
    const CUresult result = driver_.CtxEnablePeerAccess.call(peer_context, 0);
    if (result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) return absl::OkStatus();
    return user->Check(driver_.CtxEnablePeerAccess.name, result);
  }));
  if (!peer->address_space.has_value()) return absl::OkStatus();
  return peer->address_space->ShareWith(user->device());
}

// Returns the device in whose context host memory is pinned; a portable registration then serves
// every device. A context that is running is preferred to starting another. The choice never
// changes, so that Unpin() uses the same context as Pin().
int CudaBackend::PinningDevice() {
  const auto running =
      std::ranges::find_if(devices_, [](const Device& device) { return device.context.started(); });
  const int best = running == devices_.end() ? 0 : static_cast<int>(running - devices_.begin());
  int chosen = -1;
  return pinning_device_.compare_exchange_strong(chosen, best) ? best : chosen;
}

absl::Status CudaBackend::Pin(std::byte* address, Bytes size) {
  const Bytes page(sysconf(_SC_PAGESIZE));
  if (size == 0_B || size % page != 0_B || Bytes(ToDevicePointer(address)) % page != 0_B) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot pin %d bytes at %p: they are not whole pages of %v", size.count(), address, page));
  }
  return WithContext(CallRelaxed(PinningDevice(), driver_.MemHostRegister, address, size.count(),
                                 CU_MEMHOSTREGISTER_PORTABLE),
                     absl::StrFormat("cannot pin %v", size));
}

absl::Status CudaBackend::Unpin(std::byte* address, Bytes /*size*/) {
  return CallRelaxed(PinningDevice(), driver_.MemHostUnregister, address);
}

}  // namespace tidegate::internal
