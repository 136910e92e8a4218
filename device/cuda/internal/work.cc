// What CudaBackend puts on streams: copies, fills, host functions and kernels.

#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/cuda/internal/backend.h"

namespace tidegate::internal {
namespace {

using HostFunction = absl::AnyInvocable<void() &&>;

void RunAndDelete(void* function) {
  const std::unique_ptr<HostFunction> owned(static_cast<HostFunction*>(function));
  std::move (*owned)();
}

// The device that holds `address`, or nothing for host memory. The driver is asked because the
// memory may be the host program's. REQUIRES: `context` is current.
absl::StatusOr<std::optional<int>> Locate(CudaContext& context, const void* address) {
  unsigned int type = 0;
  int device = 0;
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> values{&type, &device};
  TG_RETURN_IF_ERROR(context.Call(context.driver().PointerGetAttributes, attributes.size(),
                                  attributes.data(), values.data(), ToDevicePointer(address)));
  // Memory that the driver has never heard of has type 0.
  if (type == 0 || type == CU_MEMORYTYPE_HOST) return std::nullopt;
  return device;
}

}  // namespace

absl::Status CudaBackend::Copy(StreamHandle stream, void* to, const void* from, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return context->Enter([&] {
    if (size == 0_B) return absl::OkStatus();
    TG_ASSIGN_OR_RETURN(const std::optional<int> target, Locate(*context, to));
    TG_ASSIGN_OR_RETURN(const std::optional<int> source, Locate(*context, from));
    if (!target && !source) {
      TG_RETURN_IF_ERROR(
          context->CheckNotCapturing(Native(stream), "copy between host addresses on"));
      // The driver's own copy between host addresses would block the caller, even with both pinned.
      return RunOnHost(stream, [=] { std::memcpy(to, from, size.count()); });
    }
    if (!target || !source || (target == stream.device && source == stream.device)) {
      return context->Call(driver_.MemcpyAsync, ToDevicePointer(to), ToDevicePointer(from),
                           size.count(), Native(stream));
    }
    TG_RETURN_IF_ERROR(
        context->CheckNotCapturing(Native(stream), "copy another device's memory on"));
    // Only cuMemcpyPeerAsync() reaches another device's mapped memory without peer access.
    TG_ASSIGN_OR_RETURN(CudaContext* const writer, FindContext(*target));
    TG_ASSIGN_OR_RETURN(CudaContext* const reader, FindContext(*source));
    TG_ASSIGN_OR_RETURN(CUcontext to_context, writer->Get());
    TG_ASSIGN_OR_RETURN(CUcontext from_context, reader->Get());
    return context->Call(driver_.MemcpyPeerAsync, ToDevicePointer(to), to_context,
                         ToDevicePointer(from), from_context, size.count(), Native(stream));
  });
}

absl::Status CudaBackend::Fill(StreamHandle stream, void* to, std::byte value, Bytes size) {
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  return context->Enter([&] {
    if (size == 0_B) return absl::OkStatus();
    return context->Call(driver_.MemsetD8Async, ToDevicePointer(to),
                         std::to_integer<unsigned char>(value), size.count(), Native(stream));
  });
}

absl::Status CudaBackend::RunOnHost(StreamHandle stream, HostFunction function) {
  if (!function) return absl::InvalidArgumentError("cannot run an empty host function");
  auto owned = std::make_unique<HostFunction>(std::move(function));
  TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(stream.device));
  TG_RETURN_IF_ERROR(context->Enter([&] {
    // The function runs once, and a graph would run it at every launch.
    TG_RETURN_IF_ERROR(context->CheckNotCapturing(Native(stream), "run a host function on"));
    return context->Call(driver_.LaunchHostFunc, Native(stream), RunAndDelete, owned.get());
  }));
  // RunAndDelete() now owns the function. If the device fails before running it, it is leaked.
  std::ignore = owned.release();
  return absl::OkStatus();
}

absl::Status CudaBackend::LoadKernel(int device, const Kernel& kernel) {
  TG_ASSIGN_OR_RETURN(Device* const found, FindDevice(device));
  return found->kernels.Get(kernel).status();
}

absl::Status CudaBackend::Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                                 std::span<const std::byte> parameters) {
  TG_ASSIGN_OR_RETURN(Device* const device, FindDevice(stream.device));
  TG_ASSIGN_OR_RETURN(CUfunction function, device->kernels.Get(kernel));
  // The parameters are passed as a buffer, so that the driver knows their size and never reads past
  // the end.
  size_t size = parameters.size();
  std::array<void*, 5> buffer{CU_LAUNCH_PARAM_BUFFER_POINTER,
                              const_cast<std::byte*>(parameters.data()),
                              CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  absl::Status status =
      Call(stream.device, driver_.LaunchKernel, function, grid.blocks, 1, 1, grid.threads_per_block,
           1, 1, 0, Native(stream), nullptr, buffer.data());
  if (status.ok()) return status;
  return WithContext(status, absl::StrFormat("cannot launch \"%s\" on %d blocks of %d threads",
                                             kernel.name, grid.blocks, grid.threads_per_block));
}

}  // namespace tidegate::internal
