#include "tidegate/device/sim/internal/machine.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/internal/event_checks.h"

namespace tidegate::internal {
namespace {

// Storage for a kernel's parameters, aligned for any vector type.
struct alignas(64) Parameters {
  std::array<std::byte, 64> bytes;
};

template <typename Table, typename Handle>
auto Find(Table& table, Handle handle) -> absl::StatusOr<decltype(&table[nullptr].state)> {
  const std::string_view kind = std::is_same_v<Handle, StreamHandle> ? "stream" : "event";
  const auto found = table.find(handle.native);
  if (found == table.end()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s %p was destroyed, or is not one that this simulator created", kind, handle.native));
  }
  if (found->second.device != handle.device) {
    return absl::InvalidArgumentError(absl::StrFormat("%s %p is on device %d, not device %d", kind,
                                                      handle.native, found->second.device,
                                                      handle.device));
  }
  return &found->second.state;
}

template <typename Table, typename Handle>
absl::Status Erase(Table& table, Handle handle) {
  TG_RETURN_IF_ERROR(Find(table, handle).status());
  table.erase(handle.native);
  return absl::OkStatus();
}

absl::Status CheckKernel(const Kernel& kernel) {
  if (kernel.host != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("kernel \"%s\" has no host form for the simulator to run: set Kernel::host",
                      kernel.name == nullptr ? "" : kernel.name));
}

}  // namespace

SimMachine::SimMachine(const SimOptions& options) : options_(options), scheduler_(options) {
  memories_.reserve(options.devices);
  for (int i = 0; i < options.devices; ++i) memories_.emplace_back(options.memory, options.granule);
}

void SimMachine::PassTime() {
  now_ += absl::Microseconds(1);
  scheduler_.PassTime();
  if (!scheduler_.idle()) return;
  for (SimMemory& memory : memories_) memory.EndQuarantine();
}

Bytes SimMachine::pinned() const {
  Bytes total;
  for (const auto& [address, size] : pins_) total += size;
  return total;
}

absl::StatusOr<DeviceInfo> SimMachine::DescribeDevice(int device) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  return DeviceInfo{.name = absl::StrCat("sim:", device),
                    .description = "simulator",
                    .memory = options_.memory,
                    .granule = options_.granule,
                    .can_map = options_.can_map,
                    .host_accessible = options_.host_accessible,
                    .has_extents = options_.can_map && options_.has_extents};
}

absl::StatusOr<StreamHandle> SimMachine::CreateStream(int device, std::string_view /*name*/) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  const StreamHandle stream = {reinterpret_cast<void*>(++last_handle_), device};
  streams_[stream.native] = {device, scheduler_.NewQueue()};
  return stream;
}

absl::Status SimMachine::DestroyStream(StreamHandle stream) { return Erase(streams_, stream); }

absl::StatusOr<StreamInfo> SimMachine::DescribeStream(StreamHandle stream) {
  TG_RETURN_IF_ERROR(Find(streams_, stream).status());
  return StreamInfo{.id = reinterpret_cast<uintptr_t>(stream.native)};
}

absl::StatusOr<EventHandle> SimMachine::CreateEvent(int device) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  const EventHandle event = {reinterpret_cast<void*>(++last_handle_), device};
  events_[event.native].device = device;
  return event;
}

absl::StatusOr<EventHandle> SimMachine::CreateTimedEvent(int device) {
  TG_ASSIGN_OR_RETURN(const EventHandle event, CreateEvent(device));
  events_[event.native].state.timed = true;
  return event;
}

absl::StatusOr<absl::Duration> SimMachine::ElapsedTime(EventHandle from, EventHandle to) {
  TG_RETURN_IF_ERROR(CheckSameClock(from, to));
  TG_ASSIGN_OR_RETURN(const absl::Duration start, TimeOf(from));
  TG_ASSIGN_OR_RETURN(const absl::Duration end, TimeOf(to));
  return end - start;
}

absl::StatusOr<absl::Duration> SimMachine::TimeOf(EventHandle event) {
  TG_ASSIGN_OR_RETURN(const Event* state, Find(events_, event));
  if (state->time == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("event %p is not a timed event that was recorded", event.native));
  }
  if (!state->record.position.reached()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("event %p is not complete yet. Query it first", event.native));
  }
  return *state->time;
}

absl::Status SimMachine::DestroyEvent(EventHandle event) { return Erase(events_, event); }

absl::Status SimMachine::RecordEvent(EventHandle event, StreamHandle stream) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(events_, event));
  TG_ASSIGN_OR_RETURN(const auto* queue, Find(streams_, stream));
  if (event.device != stream.device) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot record an event of device %d on a stream of device %d",
                        event.device, stream.device));
  }
  if (state->timed) {
    state->time = std::make_shared<absl::Duration>();
    scheduler_.Submit(*queue, [this, time = state->time] { *time = now_; });
  }
  state->record = scheduler_.Record(*queue);
  return absl::OkStatus();
}

absl::StatusOr<bool> SimMachine::QueryEvent(EventHandle event) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(events_, event));
  return scheduler_.Query(state->record);
}

absl::Status SimMachine::WaitEvent(StreamHandle stream, EventHandle event) {
  TG_ASSIGN_OR_RETURN(const Event* state, Find(events_, event));
  return Submit(stream, state->record.position);
}

absl::StatusOr<std::byte*> SimMachine::Allocate(int device, Bytes size) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  return memories_[device].Allocate(size);
}

absl::Status SimMachine::Free(int device, std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  return memories_[device].Free(address, size);
}

absl::StatusOr<std::byte*> SimMachine::Reserve(int device, Bytes size) {
  TG_RETURN_IF_ERROR(CheckCanMap(device));
  return memories_[device].Reserve(size);
}

absl::Status SimMachine::Unreserve(int device, std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(CheckCanMap(device));
  return memories_[device].Unreserve(address, size);
}

absl::Status SimMachine::Map(int device, std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(CheckCanMap(device));
  return memories_[device].Map(address, size);
}

absl::Status SimMachine::MapExtent(int device, std::byte* address, Bytes size) {
  if (!options_.has_extents) return Map(device, address, size);
  TG_RETURN_IF_ERROR(CheckCanMap(device));
  return memories_[device].MapExtent(address, size);
}

absl::Status SimMachine::Unmap(int device, std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(CheckCanMap(device));
  return memories_[device].Unmap(address, size);
}

absl::Status SimMachine::EnablePeerAccess(int device, int owner) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  return CheckDevice(owner);
}

absl::Status SimMachine::Pin(std::byte* address, Bytes size) {
  TG_RETURN_IF_ERROR(SimMemory::CheckWholeUnits(address, size, Bytes(sysconf(_SC_PAGESIZE))));
  if (const auto after = pins_.lower_bound(address + size.count()); after != pins_.begin()) {
    const auto& [start, length] = *std::prev(after);
    if (start + length.count() > address) {
      return SimMemory::BadRange(address, size, "overlaps one that is already pinned");
    }
  }
  pins_.emplace(address, size);
  return absl::OkStatus();
}

absl::Status SimMachine::Unpin(std::byte* address, Bytes size) {
  const auto found = pins_.find(address);
  if (found == pins_.end() || found->second != size) {
    return SimMemory::BadRange(address, size, "is not one that was pinned");
  }
  pins_.erase(found);
  return absl::OkStatus();
}

absl::Status SimMachine::Copy(StreamHandle stream, void* to, const void* from, Bytes size) {
  // An empty range may be null, which memcpy and memset do not allow.
  if (size == 0_B) return Find(streams_, stream).status();
  return Submit(stream, [=] { std::memcpy(to, from, size.count()); });
}

absl::Status SimMachine::Fill(StreamHandle stream, void* to, std::byte value, Bytes size) {
  if (size == 0_B) return Find(streams_, stream).status();
  return Submit(stream, [=] { std::memset(to, std::to_integer<int>(value), size.count()); });
}

absl::Status SimMachine::RunOnHost(StreamHandle stream, SimScheduler::Work function) {
  if (!function) return absl::InvalidArgumentError("cannot run an empty function on a stream");
  return Submit(stream, std::move(function));
}

absl::Status SimMachine::LoadKernel(int device, const Kernel& kernel) {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  return CheckKernel(kernel);
}

absl::Status SimMachine::Launch(StreamHandle stream, const Kernel& kernel, Grid /*grid*/,
                                std::span<const std::byte> parameters) {
  TG_RETURN_IF_ERROR(CheckKernel(kernel));
  std::vector<Parameters> copy(parameters.size() / sizeof(Parameters) + 1);
  std::ranges::copy(parameters, std::as_writable_bytes(std::span(copy)).begin());
  return Submit(stream, [body = kernel.host, copy = std::move(copy)] { body(copy.data()); });
}

absl::Status SimMachine::CheckDevice(int device) const {
  if (device >= 0 && device < options_.devices) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "there is no simulated device %d: they are numbered 0 to %d", device, options_.devices - 1));
}

absl::Status SimMachine::CheckCanMap(int device) const {
  TG_RETURN_IF_ERROR(CheckDevice(device));
  if (options_.can_map) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "this simulator was opened with can_map = false: use Allocate()");
}

absl::Status SimMachine::Submit(StreamHandle stream, SimScheduler::Task task) {
  TG_ASSIGN_OR_RETURN(const auto* queue, Find(streams_, stream));
  scheduler_.Submit(*queue, std::move(task));
  return absl::OkStatus();
}

}  // namespace tidegate::internal
