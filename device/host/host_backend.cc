#include "tidegate/device/host/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <deque>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/internal/cgroup.h"
#include "tidegate/device/host/internal/device_memory.h"
#include "tidegate/device/host/internal/streams.h"

namespace tidegate {
namespace {

constexpr int kMostDevices = 1024;
constexpr Bytes kLargestGranule = 1_GiB;

// Storage for a kernel's parameters, aligned for any vector type.
struct alignas(64) ParameterBlock {
  std::array<std::byte, 64> bytes;
};

absl::Status CheckHostForm(const Kernel& kernel) {
  if (kernel.host != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("kernel \"%s\" has no host form: set Kernel::host, or use a CUDA device",
                      kernel.name == nullptr ? "" : kernel.name));
}

class HostBackend final : public Backend {
 public:
  explicit HostBackend(HostOptions options) : options_(options), streams_(*options.clock) {
    for (int i = 0; i < options.devices; ++i) memory_.emplace_back(options.memory, options.granule);
  }

  int device_count() const override { return options_.devices; }
  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return DeviceInfo{.name = "host",
                      .description = "processor and RAM",
                      .memory = options_.memory,
                      .granule = options_.granule,
                      .can_map = options_.can_map,
                      .host_accessible = true};
  }

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return streams_.CreateStream(device, name);
  }
  absl::Status DestroyStream(StreamHandle stream) override {
    return streams_.DestroyStream(stream);
  }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    return streams_.DescribeStream(stream);
  }

  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return streams_.CreateEvent(device, /*timed=*/false);
  }
  absl::StatusOr<EventHandle> CreateTimedEvent(int device) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return streams_.CreateEvent(device, /*timed=*/true);
  }
  absl::StatusOr<absl::Duration> ElapsedTime(EventHandle from, EventHandle to) override {
    return internal::HostStreams::ElapsedTime(from, to);
  }
  absl::Status DestroyEvent(EventHandle event) override { return streams_.DestroyEvent(event); }
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    return streams_.RecordEvent(event, stream);
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    return internal::HostStreams::QueryEvent(event);
  }
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return streams_.WaitEvent(stream, event);
  }
  bool WakeOnCompletion(EventHandle event, absl::AnyInvocable<void() &&> wake) override {
    return internal::HostStreams::WakeOnCompletion(event, std::move(wake));
  }

  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return memory_[device].Allocate(size);
  }
  absl::Status Free(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return memory_[device].Free(address, size);
  }
  absl::StatusOr<std::byte*> Reserve(int device, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckCanMap(device));
    return memory_[device].Reserve(size);
  }
  absl::Status Unreserve(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckCanMap(device));
    return memory_[device].Unreserve(address, size);
  }
  absl::Status Map(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckCanMap(device));
    return memory_[device].Map(address, size);
  }
  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(CheckCanMap(device));
    return memory_[device].Unmap(address, size);
  }
  absl::Status EnablePeerAccess(int device, int owner) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return CheckDevice(owner);
  }

  absl::Status Pin(std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(internal::CheckWholeUnits(address, size, internal::PageSize()));
    if (mlock(address, size.count()) == 0) return absl::OkStatus();
    const int error = errno;
    munlock(address, size.count());  // A failed call may have locked a part.
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot pin %v: %s. Raise the limit on locked memory (ulimit -l).", size,
                        std::generic_category().message(error)));
  }
  absl::Status Unpin(std::byte* address, Bytes size) override {
    TG_RETURN_IF_ERROR(internal::CheckWholeUnits(address, size, internal::PageSize()));
    if (munlock(address, size.count()) == 0) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot unpin %v at %p: it is not all mapped. Unpin memory before freeing it.", size,
        address));
  }

  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    // An empty range may be null, which memcpy and memset do not allow.
    if (size == 0_B) return DescribeStream(stream).status();
    return streams_.Submit(stream, [=] { std::memcpy(to, from, size.count()); });
  }
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    if (size == 0_B) return DescribeStream(stream).status();
    return streams_.Submit(stream,
                           [=] { std::memset(to, std::to_integer<int>(value), size.count()); });
  }
  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    if (!function) return absl::InvalidArgumentError("cannot run an empty function on a stream");
    return streams_.Submit(stream, std::move(function));
  }
  absl::Status LoadKernel(int device, const Kernel& kernel) override {
    TG_RETURN_IF_ERROR(CheckDevice(device));
    return CheckHostForm(kernel);
  }
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid /*grid*/,
                      std::span<const std::byte> parameters) override {
    TG_RETURN_IF_ERROR(CheckHostForm(kernel));
    std::vector<ParameterBlock> copy((parameters.size() / sizeof(ParameterBlock)) + 1);
    std::ranges::copy(parameters, std::as_writable_bytes(std::span(copy)).begin());
    return streams_.Submit(stream,
                           [body = kernel.host, copy = std::move(copy)] { body(copy.data()); });
  }

 private:
  absl::Status CheckDevice(int device) const {
    if (device >= 0 && device < options_.devices) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrFormat(
        "there is no host device %d: they are numbered 0 to %d", device, options_.devices - 1));
  }
  absl::Status CheckCanMap(int device) const {
    if (options_.can_map) return CheckDevice(device);
    return absl::FailedPreconditionError(
        "this host backend was opened with can_map = false: use Allocate()");
  }

  const HostOptions options_;
  std::deque<internal::DeviceMemory> memory_;  // One for each device.
  internal::HostStreams streams_;
};

}  // namespace

Bytes HostMemoryLimit() {
  return std::min(internal::PageSize() * sysconf(_SC_PHYS_PAGES), internal::CgroupMemoryLimit());
}

absl::StatusOr<std::shared_ptr<Backend>> OpenHostBackend(HostOptions options) {
  if (options.devices < 1 || options.devices > kMostDevices) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot open %d host devices: ask for 1 to %d", options.devices, kMostDevices));
  }
  if (!std::has_single_bit(options.granule.count()) || options.granule < internal::PageSize() ||
      options.granule > kLargestGranule) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot use a granule of %d bytes: choose a power of two from %v to %v",
                        options.granule.count(), internal::PageSize(), kLargestGranule));
  }
  if (options.clock == nullptr) return absl::InvalidArgumentError("HostOptions::clock is null");
  return std::make_shared<HostBackend>(options);
}

}  // namespace tidegate
