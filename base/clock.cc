#include "tidegate/base/clock.h"

#include <chrono>

#include "absl/base/no_destructor.h"

namespace tidegate {
namespace {

class MonotonicClock final : public Clock {
 public:
  absl::Duration Now() override {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  }
  void WaitFor(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               absl::Duration duration) override {
    signal.wait_for(lock, absl::ToChronoNanoseconds(duration));
  }
};

}  // namespace

Clock& Clock::Monotonic() {
  static absl::NoDestructor<MonotonicClock> clock;
  return *clock;
}

}  // namespace tidegate
