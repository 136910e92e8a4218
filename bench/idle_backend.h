// A backend whose ordering calls cost nothing, and whose events finish when the benchmark says.
//
// That leaves only the library's own time to measure, and a stream needs no thread. Device memory
// is only addresses, and submitted work is dropped. For one thread at a time.

#ifndef TIDEGATE_BENCH_IDLE_BACKEND_H_
#define TIDEGATE_BENCH_IDLE_BACKEND_H_

#include <cstdint>
#include <deque>

#include "tidegate/bench/support.h"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/device/host/host_backend.h"

namespace tidegate::bench {

class IdleBackend final : public ForwardingBackend {
 public:
  static constexpr uint64_t kAll = UINT64_MAX;

  IdleBackend() : ForwardingBackend(Must(OpenHostBackend({.memory = 1024_GiB}))) {}

  uint64_t records() const { return records_; }
  // Makes the first `records` event records count as finished, whether they were made already or
  // are still to come. By default every record is finished at once.
  void FinishThrough(uint64_t records) { finished_ = records; }

  absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view /*name*/) override {
    return StreamHandle{&objects_.emplace_back(), device};
  }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) override {
    return StreamInfo{.id = reinterpret_cast<uintptr_t>(stream.native)};
  }
  absl::StatusOr<EventHandle> CreateEvent(int device) override {
    return EventHandle{&objects_.emplace_back(), device};
  }
  absl::StatusOr<EventHandle> CreateTimedEvent(int device) override { return CreateEvent(device); }
  absl::StatusOr<absl::Duration> ElapsedTime(EventHandle /*from*/, EventHandle /*to*/) override {
    return absl::ZeroDuration();
  }
  absl::Status RecordEvent(EventHandle event, StreamHandle /*stream*/) override {
    *static_cast<uint64_t*>(event.native) = ++records_;
    return absl::OkStatus();
  }
  absl::StatusOr<bool> QueryEvent(EventHandle event) override {
    return *static_cast<uint64_t*>(event.native) <= finished_;
  }
  bool WakeOnCompletion(EventHandle /*event*/, absl::AnyInvocable<void() &&> /*wake*/) override {
    return false;
  }

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    const bool needed =
        call == Call::kDescribeDevice || call == Call::kReserve || call == Call::kUnreserve;
    return needed ? forward() : absl::OkStatus();
  }

 private:
  // An event holds the number of its last record; a stream needs only an address.
  std::deque<uint64_t> objects_;
  uint64_t records_ = 0;
  uint64_t finished_ = kAll;
};

}  // namespace tidegate::bench

#endif  // TIDEGATE_BENCH_IDLE_BACKEND_H_
