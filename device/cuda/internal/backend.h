// The class behind OpenCudaBackend(). Its methods are in backend.cc (devices), streams.cc (streams
// and events), memory.cc and work.cc.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_BACKEND_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_BACKEND_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/status.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/cuda/internal/address_space.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"
#include "tidegate/device/cuda/internal/kernel_cache.h"
#include "tidegate/device/cuda/internal/waker.h"
#include "tidegate/device/handles.h"
#include "tidegate/device/kernel.h"

namespace tidegate::internal {

class CudaBackend final : public Backend {
 public:
  CudaBackend(const CudaDriver& driver, bool blocking_events)
      : driver_(driver), blocking_events_(blocking_events) {}

  // Must be called once, before any other method. It starts no context.
  absl::Status FindDevices(std::optional<Bytes> granule);

  int device_count() const override { return driver_.device_count; }
  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override;
  absl::Status Batch(int device, absl::FunctionRef<absl::Status()> calls) override;

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override;
  absl::Status DestroyStream(StreamHandle stream) override;
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override;

  absl::StatusOr<EventHandle> CreateEvent(int device) override;
  absl::StatusOr<EventHandle> CreateTimedEvent(int device) override;
  absl::StatusOr<absl::Duration> ElapsedTime(EventHandle from, EventHandle to) override;
  absl::Status DestroyEvent(EventHandle event) override;
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override;
  absl::StatusOr<bool> QueryEvent(EventHandle event) override;
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override;
  absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) override;
  bool WakeOnCompletion(EventHandle event, absl::AnyInvocable<void() &&> wake) override;

  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override;
  absl::Status Free(int device, std::byte* address, Bytes size) override;
  absl::StatusOr<std::byte*> Reserve(int device, Bytes size) override;
  absl::Status Unreserve(int device, std::byte* address, Bytes size) override;
  absl::Status Map(int device, std::byte* address, Bytes size) override;
  absl::Status MapExtent(int device, std::byte* address, Bytes size) override;
  absl::Status Unmap(int device, std::byte* address, Bytes size) override;
  absl::Status EnablePeerAccess(int device, int owner) override;
  absl::Status Pin(std::byte* address, Bytes size) override;
  absl::Status Unpin(std::byte* address, Bytes size) override;

  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override;
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override;
  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override;
  absl::Status LoadKernel(int device, const Kernel& kernel) override;
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override;

 private:
  struct Device {
    Device(const CudaDriver& driver, CUdevice device, DeviceInfo description);

    const DeviceInfo info;
    CudaContext context;
    CudaKernelCache kernels;
    CudaWaker waker;
    // Unset if the device has no virtual memory management.
    std::optional<CudaAddressSpace> address_space;
    // The id of the legacy stream, or 0 until the driver has been asked.
    std::atomic<uint64_t> legacy_stream_id = 0;
  };

  absl::StatusOr<Device*> FindDevice(int device);
  absl::StatusOr<CudaContext*> FindContext(int device);
  absl::StatusOr<CudaAddressSpace*> FindAddressSpace(int device);
  int PinningDevice();

  // Each of these makes one driver call with the device's context current.
  // CudaContext::EnterRelaxed() says which calls need the second.
  template <typename... Arguments>
  absl::Status Call(int device, Arguments... arguments) {
    TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(device));
    return context->Enter([&] { return context->Call(arguments...); });
  }
  template <typename... Arguments>
  absl::Status CallRelaxed(int device, Arguments... arguments) {
    TG_ASSIGN_OR_RETURN(CudaContext* const context, FindContext(device));
    return context->EnterRelaxed([&] { return context->Call(arguments...); });
  }

  const CudaDriver driver_;
  const bool blocking_events_;
  std::deque<Device> devices_;  // Fixed by FindDevices().
  std::atomic<int> pinning_device_ = -1;
};

inline CUstream Native(StreamHandle stream) { return static_cast<CUstream>(stream.native); }
inline CUevent Native(EventHandle event) { return static_cast<CUevent>(event.native); }

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_BACKEND_H_
