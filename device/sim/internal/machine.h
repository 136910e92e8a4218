// The simulated devices, without the lock and the injected failures. Thread-compatible.
//
// Every handle and range that the simulator did not hand out is refused, even where a real driver
// might not notice.

#ifndef TIDEGATE_DEVICE_SIM_INTERNAL_MACHINE_H_
#define TIDEGATE_DEVICE_SIM_INTERNAL_MACHINE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/sim/internal/memory.h"
#include "tidegate/device/sim/internal/scheduler.h"
#include "tidegate/device/sim/options.h"

namespace tidegate::internal {

class SimMachine final : public Backend {
 public:
  explicit SimMachine(const SimOptions& options);

  // Advances the simulated clock by a microsecond, and lets queued work run.
  void PassTime();

  SimScheduler& scheduler() { return scheduler_; }
  const std::vector<SimMemory>& memories() const { return memories_; }
  size_t streams() const { return streams_.size(); }
  size_t events() const { return events_.size(); }
  Bytes pinned() const;

  int device_count() const override { return options_.devices; }
  absl::StatusOr<DeviceInfo> DescribeDevice(int device) override;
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
  absl::Status RunOnHost(StreamHandle stream, SimScheduler::Work function) override;
  absl::Status LoadKernel(int device, const Kernel& kernel) override;
  absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                      std::span<const std::byte> parameters) override;

 private:
  template <typename State>
  struct OnDevice {
    int device = 0;
    State state;
  };

  struct Event {
    SimScheduler::Event record;
    bool timed = false;
    // For a timed event that was recorded: the value of now_ when its stream reached the record.
    std::shared_ptr<absl::Duration> time;
  };

  absl::StatusOr<absl::Duration> TimeOf(EventHandle event);
  absl::Status CheckDevice(int device) const;
  absl::Status CheckCanMap(int device) const;
  absl::Status Submit(StreamHandle stream, SimScheduler::Task task);

  const SimOptions options_;
  std::vector<SimMemory> memories_;  // One for each device.
  std::map<std::byte*, Bytes> pins_;
  SimScheduler scheduler_;
  // The simulated clock, which timed events read.
  absl::Duration now_;
  uintptr_t last_handle_ = 0;
  absl::flat_hash_map<void*, OnDevice<std::shared_ptr<SimScheduler::Queue>>> streams_;
  absl::flat_hash_map<void*, OnDevice<Event>> events_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_SIM_INTERNAL_MACHINE_H_
