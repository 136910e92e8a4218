#include "tidegate/base/clock.h"

#include <chrono>
#include <thread>

#include "absl/base/no_destructor.h"

namespace tidegate {
namespace {

class MonotonicClock final : public Clock {
 public:
  absl::Duration Now() override {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  }
  void SleepFor(absl::Duration duration) override {
    std::this_thread::sleep_for(absl::ToChronoNanoseconds(duration));
  }
};

}  // namespace

Clock& Clock::Monotonic() {
  static absl::NoDestructor<MonotonicClock> clock;
  return *clock;
}

}  // namespace tidegate
