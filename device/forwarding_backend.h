// Passes every call to another backend. A wrapper derives from it and overrides what it watches:
// single methods, or Around() for all of them at once.

#ifndef TIDEGATE_DEVICE_FORWARDING_BACKEND_H_
#define TIDEGATE_DEVICE_FORWARDING_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "tidegate/base/status.h"
#include "tidegate/device/backend.h"

namespace tidegate {

class ForwardingBackend : public Backend {
 public:
  enum class Call : uint8_t {
    kDescribeDevice,
    kCreateStream,
    kDestroyStream,
    kDescribeStream,
    kCreateEvent,
    kCreateTimedEvent,
    kElapsedTime,
    kDestroyEvent,
    kRecordEvent,
    kQueryEvent,
    kWaitEvent,
    kLink,
    kAllocate,
    kFree,
    kReserve,
    kUnreserve,
    kMap,  // Map() or MapExtent().
    kUnmap,
    kEnablePeerAccess,
    kPin,
    kUnpin,
    kCopy,
    kFill,
    kRunOnHost,
    kLoadKernel,
    kLaunch
  };
  static constexpr size_t kCallKinds = static_cast<size_t>(Call::kLaunch) + 1;

  explicit ForwardingBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  int device_count() const override { return inner_->device_count(); }
  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override {
    return Forward(Call::kDescribeDevice, [&] { return inner_->DescribeDevice(device); });
  }
  absl::Status Batch(int device, absl::FunctionRef<absl::Status()> calls) override {
    return inner_->Batch(device, calls);
  }
  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    return Forward(Call::kCreateStream, [&] { return inner_->CreateStream(device, name); });
  }
  absl::Status DestroyStream(StreamHandle stream) override {
    return Forward(Call::kDestroyStream, [&] { return inner_->DestroyStream(stream); });
  }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    return Forward(Call::kDescribeStream, [&] { return inner_->DescribeStream(stream); });
  }
  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    return Forward(Call::kCreateEvent, [&] { return inner_->CreateEvent(device); });
  }
  absl::StatusOr<EventHandle> CreateTimedEvent(int device) override {
    return Forward(Call::kCreateTimedEvent, [&] { return inner_->CreateTimedEvent(device); });
  }
  absl::StatusOr<absl::Duration> ElapsedTime(EventHandle from, EventHandle to) override {
    return Forward(Call::kElapsedTime, [&] { return inner_->ElapsedTime(from, to); });
  }
  absl::Status DestroyEvent(EventHandle event) override {
    return Forward(Call::kDestroyEvent, [&] { return inner_->DestroyEvent(event); });
  }
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    return Forward(Call::kRecordEvent, [&] { return inner_->RecordEvent(event, stream); });
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    return Forward(Call::kQueryEvent, [&] { return inner_->QueryEvent(event); });
  }
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return Forward(Call::kWaitEvent, [&] { return inner_->WaitEvent(stream, event); });
  }
  absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) override {
    return Forward(Call::kLink, [&] { return inner_->Link(from, via, to); });
  }
  bool WakeOnCompletion(EventHandle event, absl::AnyInvocable<void() &&> wake) override {
    return inner_->WakeOnCompletion(event, std::move(wake));
  }
  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    return Forward(Call::kAllocate, [&] { return inner_->Allocate(device, size); });
  }
  absl::Status Free(int device, std::byte* address, Bytes size) override {
    return Forward(Call::kFree, [&] { return inner_->Free(device, address, size); });
  }
  absl::StatusOr<std::byte*> Reserve(int device, Bytes size) override {
    return Forward(Call::kReserve, [&] { return inner_->Reserve(device, size); });
  }
  absl::Status Unreserve(int device, std::byte* address, Bytes size) override {
    return Forward(Call::kUnreserve, [&] { return inner_->Unreserve(device, address, size); });
  }
  absl::Status Map(int device, std::byte* address, Bytes size) override {
    return Forward(Call::kMap, [&] { return inner_->Map(device, address, size); });
  }
  absl::Status MapExtent(int device, std::byte* address, Bytes size) override {
    return Forward(Call::kMap, [&] { return inner_->MapExtent(device, address, size); });
  }
  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    return Forward(Call::kUnmap, [&] { return inner_->Unmap(device, address, size); });
  }
  absl::Status EnablePeerAccess(int device, int owner) override {
    return Forward(Call::kEnablePeerAccess,
                   [&] { return inner_->EnablePeerAccess(device, owner); });
  }
  absl::Status Pin(std::byte* address, Bytes size) override {
    return Forward(Call::kPin, [&] { return inner_->Pin(address, size); });
  }
  absl::Status Unpin(std::byte* address, Bytes size) override {
    return Forward(Call::kUnpin, [&] { return inner_->Unpin(address, size); });
  }
  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    return Forward(Call::kCopy, [&] { return inner_->Copy(stream, to, from, size); });
  }
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    return Forward(Call::kFill, [&] { return inner_->Fill(stream, to, value, size); });
  }
  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    return Forward(Call::kRunOnHost,
                   [&] { return inner_->RunOnHost(stream, std::move(function)); });
  }
  absl::Status LoadKernel(int device, const Kernel& kernel) override {
    return Forward(Call::kLoadKernel, [&] { return inner_->LoadKernel(device, kernel); });
  }
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override {
    return Forward(Call::kLaunch, [&] { return inner_->Launch(stream, kernel, grid, parameters); });
  }
  bool wants_annotations() const override { return inner_->wants_annotations(); }
  void Annotate(const Annotation& annotation) override { inner_->Annotate(annotation); }
  void Notify(const Notice& notice) override { inner_->Notify(notice); }

 protected:
  // Wraps every call that can fail, on the caller's thread. An override must either call `forward`
  // once and return its status, or return an error without calling it.
  virtual absl::Status Around(Call /*call*/, absl::FunctionRef<absl::Status()> forward) {
    return forward();
  }

 private:
  template <typename Function, typename Result = std::invoke_result_t<Function>>
  Result Forward(Call call, Function function) {
    if constexpr (std::is_same_v<Result, absl::Status>) {
      return Around(call, function);
    } else {
      typename Result::value_type value{};
      TG_RETURN_IF_ERROR(Around(call, [&]() -> absl::Status {
        TG_ASSIGN_OR_RETURN(value, function());
        return absl::OkStatus();
      }));
      return value;
    }
  }

  std::shared_ptr<Backend> inner_;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_FORWARDING_BACKEND_H_
