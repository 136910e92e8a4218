// A backend for tests, which runs queued work in any order that streams and events allow, and can
// fail any call. A missing wait that a GPU forgives a million times goes wrong here in a few seeds.
//
// It has no threads. Work runs inside later calls, on the caller's thread, so a host function must
// not block. Polling is enough to make progress. The same seed and the same calls give the same
// run; for that, use one thread and Polling::kManual. Timed events read a simulated clock, on which
// each call takes a microsecond.
//
// Opening one costs a few heap allocations. Thread-safe: every call takes one lock, and work runs
// under it. Work that is still queued when the backend is destroyed never runs.

#ifndef TIDEGATE_DEVICE_SIM_SIM_BACKEND_H_
#define TIDEGATE_DEVICE_SIM_SIM_BACKEND_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/device/sim/options.h"

namespace tidegate {

namespace internal {
class SimMachine;
}  // namespace internal

class SimBackend final : public ForwardingBackend {
 public:
  // The resources that callers have created and not yet destroyed, over all devices.
  struct Holdings {
    uint64_t streams = 0;
    uint64_t events = 0;
    // The bytes that are allocated or mapped.
    Bytes memory;
    Bytes address_space;
    Bytes pinned;

    friend bool operator==(const Holdings&, const Holdings&) = default;
  };

  static absl::StatusOr<std::shared_ptr<SimBackend>> Open(const SimOptions& options = {});

  // Makes the call with this index return `error` and have no effect; calls() is the next call's
  // index. After kAborted every later call fails too. Each use replaces the previous one, so an OK
  // status cancels a planned failure.
  void FailCall(uint64_t index, absl::Status error);
  // How many calls that can fail have been made.
  uint64_t calls() const;
  // The kind of call that the latest FailCall() made fail. Unset until that has happened.
  std::optional<Call> failed_call() const;

  // Runs all queued work, even after kAborted, since a failed device may still touch the memory
  // that it was given.
  void Drain();

  Holdings holdings() const;

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override;

 private:
  explicit SimBackend(const std::shared_ptr<internal::SimMachine>& machine);

  mutable internal::Mutex mu_;
  internal::SimMachine& machine_ ABSL_GUARDED_BY(mu_);  // The base class owns it.
  uint64_t calls_ ABSL_GUARDED_BY(mu_) = 0;
  uint64_t failing_index_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mu_);
  std::optional<Call> failed_call_ ABSL_GUARDED_BY(mu_);
  absl::Status aborted_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_SIM_SIM_BACKEND_H_
