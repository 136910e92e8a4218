// Passes every call to another backend. A wrapper derives from it and overrides what it watches.

#ifndef TIDEGATE_DEVICE_FORWARDING_BACKEND_H_
#define TIDEGATE_DEVICE_FORWARDING_BACKEND_H_

#include <memory>
#include <utility>

#include "tidegate/device/backend.h"

namespace tidegate {

class ForwardingBackend : public Backend {
 public:
  explicit ForwardingBackend(std::shared_ptr<Backend> inner) : inner_(std::move(inner)) {}

  int device_count() const override { return inner_->device_count(); }
  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override {
    return inner_->DescribeDevice(device);
  }
  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) override {
    return inner_->CreateStream(device, name);
  }
  absl::Status DestroyStream(StreamHandle stream) override { return inner_->DestroyStream(stream); }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    return inner_->DescribeStream(stream);
  }
  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    return inner_->CreateEvent(device);
  }
  absl::Status DestroyEvent(EventHandle event) override { return inner_->DestroyEvent(event); }
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    return inner_->RecordEvent(event, stream);
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override { return inner_->QueryEvent(event); }
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return inner_->WaitEvent(stream, event);
  }
  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    return inner_->Allocate(device, size);
  }
  absl::Status Free(int device, std::byte* address, Bytes size) override {
    return inner_->Free(device, address, size);
  }
  absl::StatusOr<std::byte*> Reserve(int device, Bytes size) override {
    return inner_->Reserve(device, size);
  }
  absl::Status Unreserve(int device, std::byte* address, Bytes size) override {
    return inner_->Unreserve(device, address, size);
  }
  absl::Status Map(int device, std::byte* address, Bytes size) override {
    return inner_->Map(device, address, size);
  }
  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    return inner_->Unmap(device, address, size);
  }
  absl::Status EnablePeerAccess(int device, int owner) override {
    return inner_->EnablePeerAccess(device, owner);
  }
  absl::Status Pin(std::byte* address, Bytes size) override { return inner_->Pin(address, size); }
  absl::Status Unpin(std::byte* address, Bytes size) override {
    return inner_->Unpin(address, size);
  }
  absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) override {
    return inner_->Copy(stream, to, from, size);
  }
  absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) override {
    return inner_->Fill(stream, to, value, size);
  }
  absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) override {
    return inner_->RunOnHost(stream, std::move(function));
  }
  absl::Status LoadKernel(int device, const Kernel& kernel) override {
    return inner_->LoadKernel(device, kernel);
  }
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override {
    return inner_->Launch(stream, kernel, grid, parameters);
  }
  bool wants_annotations() const override { return inner_->wants_annotations(); }
  void Annotate(const Annotation& annotation) override { inner_->Annotate(annotation); }

 private:
  std::shared_ptr<Backend> inner_;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_FORWARDING_BACKEND_H_
