// Feeds the library's race checker from inside the stand-in driver.
//
// A Checker wraps one backend and sees only the calls that pass through it. Here the same vector
// clocks and shadow memory see every record, wait, query and copy of the process, whoever makes it.
// REQUIRES: the driver's mutex is held.

#ifndef TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_RACE_OBSERVER_H_
#define TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_RACE_OBSERVER_H_

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "tidegate/device/check/internal/order.h"
#include "tidegate/device/check/internal/shadow.h"
#include "tidegate/device/check/race.h"
#include "tidegate/tests/fake_cuda/observer.h"

namespace tidegate::emulated_gpu {

class RaceObserver final : public fake_cuda::Observer {
 public:
  // Prints each race, and appends that message to `races`, which must outlive the observer.
  explicit RaceObserver(std::deque<std::string>& races) : races_(races) {}

  void Begin(fake_cuda::Lane lane, std::string_view name) override;
  void End(fake_cuda::Lane lane) override;
  void Submit(fake_cuda::Lane lane, const fake_cuda::Footprint& footprint) override;
  fake_cuda::Mark MarkEnd(fake_cuda::Lane lane) override;
  void Follow(fake_cuda::Lane lane, const fake_cuda::Mark& mark) override;
  void Complete(const fake_cuda::Mark& mark) override;
  void Release(std::string_view call, uintptr_t address, size_t size) override;

 private:
  void Report(const std::optional<Race>& race);

  std::deque<std::string>& races_;
  internal::check::Order order_;
  internal::check::Shadow shadow_{order_};
  std::map<fake_cuda::Lane, internal::check::Actor> actors_;
};

}  // namespace tidegate::emulated_gpu

#endif  // TIDEGATE_TESTS_EMULATED_GPU_RUNTIME_RACE_OBSERVER_H_
