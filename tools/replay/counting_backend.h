// Counts the calls that ordering and memory management make to a backend.
//
// Copies, fills and launches are the program's own work, and are not counted. Thread-safe.

#ifndef TIDEGATE_TOOLS_REPLAY_COUNTING_BACKEND_H_
#define TIDEGATE_TOOLS_REPLAY_COUNTING_BACKEND_H_

#include <atomic>
#include <cstdint>

#include "tidegate/device/forwarding_backend.h"

namespace tidegate::tools {

class CountingBackend final : public ForwardingBackend {
 public:
  using ForwardingBackend::ForwardingBackend;

  uint64_t calls() const { return calls_; }

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    if (call >= Call::kCreateEvent && call <= Call::kUnmap) {
      calls_.fetch_add(1, std::memory_order_relaxed);
    }
    return forward();
  }

 private:
  std::atomic<uint64_t> calls_ = 0;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_COUNTING_BACKEND_H_
