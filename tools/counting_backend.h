// Counts the calls that ordering and memory management make to a backend.
//
// Copies, fills and launches are the program's own work, and are not counted. Thread-safe.

#ifndef TIDEGATE_TOOLS_COUNTING_BACKEND_H_
#define TIDEGATE_TOOLS_COUNTING_BACKEND_H_

#include <atomic>
#include <cstdint>

#include "tidegate/device/forwarding_backend.h"

namespace tidegate::tools {

class CountingBackend final : public ForwardingBackend {
  using Inner = ForwardingBackend;

 public:
  using ForwardingBackend::ForwardingBackend;

  uint64_t calls() const { return calls_; }

  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    return Count(Inner::CreateEvent(device));
  }
  absl::Status DestroyEvent(EventHandle event) override {
    return Count(Inner::DestroyEvent(event));
  }
  absl::Status RecordEvent(EventHandle event, StreamHandle stream) override {
    return Count(Inner::RecordEvent(event, stream));
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    return Count(Inner::QueryEvent(event));
  }
  absl::Status WaitEvent(StreamHandle stream, EventHandle event) override {
    return Count(Inner::WaitEvent(stream, event));
  }
  absl::StatusOr<std::byte*> Allocate(int device, Bytes size) override {
    return Count(Inner::Allocate(device, size));
  }
  absl::Status Free(int device, std::byte* address, Bytes size) override {
    return Count(Inner::Free(device, address, size));
  }
  absl::StatusOr<std::byte*> Reserve(int device, Bytes size) override {
    return Count(Inner::Reserve(device, size));
  }
  absl::Status Unreserve(int device, std::byte* address, Bytes size) override {
    return Count(Inner::Unreserve(device, address, size));
  }
  absl::Status Map(int device, std::byte* address, Bytes size) override {
    return Count(Inner::Map(device, address, size));
  }
  absl::Status Unmap(int device, std::byte* address, Bytes size) override {
    return Count(Inner::Unmap(device, address, size));
  }

 private:
  template <typename Result>
  Result Count(Result result) {
    calls_.fetch_add(1, std::memory_order_relaxed);
    return result;
  }

  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_COUNTING_BACKEND_H_
