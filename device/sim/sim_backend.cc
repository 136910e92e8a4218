#include "tidegate/device/sim/sim_backend.h"

#include <bit>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/device/sim/internal/machine.h"

namespace tidegate {

absl::StatusOr<std::shared_ptr<SimBackend>> SimBackend::Open(const SimOptions& options) {
  constexpr int kMostDevices = 1024;
  if (options.devices < 1 || options.devices > kMostDevices) {
    return absl::InvalidArgumentError(absl::StrFormat("cannot simulate %d devices: ask for 1 to %d",
                                                      options.devices, kMostDevices));
  }
  if (!std::has_single_bit(options.granule.count()) || options.granule < 256_B ||
      options.granule > 1_GiB) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "cannot use a granule of %d bytes: choose a power of two from 256 B to 1 GiB",
        options.granule.count()));
  }
  if (options.memory < options.granule || options.memory > 1024_GiB) {
    return absl::InvalidArgumentError(
        absl::StrFormat("cannot simulate %v of memory: choose from one granule, %v, to 1 TiB",
                        options.memory, options.granule));
  }
  return std::shared_ptr<SimBackend>(
      new SimBackend(std::make_shared<internal::SimMachine>(options)));
}

SimBackend::SimBackend(const std::shared_ptr<internal::SimMachine>& machine)
    : ForwardingBackend(machine), machine_(*machine) {}

void SimBackend::FailCall(uint64_t index, absl::Status error) {
  const internal::MutexLock lock(mu_);
  failing_index_ = index;
  failure_ = std::move(error);
  failed_call_.reset();
}

uint64_t SimBackend::calls() const {
  const internal::MutexLock lock(mu_);
  return calls_;
}

std::optional<SimBackend::Call> SimBackend::failed_call() const {
  const internal::MutexLock lock(mu_);
  return failed_call_;
}

void SimBackend::Drain() {
  const internal::MutexLock lock(mu_);
  machine_.scheduler().Drain();
}

SimBackend::Holdings SimBackend::holdings() const {
  const internal::MutexLock lock(mu_);
  Holdings holdings = {
      .streams = machine_.streams(), .events = machine_.events(), .pinned = machine_.pinned()};
  for (const internal::SimMemory& memory : machine_.memories()) {
    holdings.memory += memory.used();
    holdings.address_space += memory.reserved();
  }
  return holdings;
}

absl::Status SimBackend::Around(Call call, absl::FunctionRef<absl::Status()> forward) {
  const internal::MutexLock lock(mu_);
  const uint64_t index = calls_++;
  if (!aborted_.ok()) return aborted_;
  if (index == failing_index_ && !failure_.ok()) {
    failed_call_ = call;
    if (absl::IsAborted(failure_)) aborted_ = failure_;
    return failure_;
  }
  absl::Status status = forward();
  machine_.PassTime();
  return status;
}

}  // namespace tidegate
