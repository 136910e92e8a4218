// Runs programs on the simulator, under the checker, and says what went wrong.
//
// A run is deterministic, uses one thread and never sleeps.

#ifndef TIDEGATE_TESTS_STRESS_RANDOM_EXECUTE_H_
#define TIDEGATE_TESTS_STRESS_RANDOM_EXECUTE_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "tidegate/device/forwarding_backend.h"
#include "tidegate/tests/stress/random/program.h"

namespace tidegate::test {

struct Conditions {
  // Unless it is OK, the backend call with this index fails with it.
  absl::Status failure;
  uint64_t failing_call = 0;
  // Goes between the library and the checker, to plant a mistake.
  std::function<std::shared_ptr<Backend>(std::shared_ptr<Backend>)> wrap;
  // False leaves mistakes for the sequential model alone to find.
  bool check = true;
};

struct Outcome {
  // The first race, wrong byte, wrong status, hang or leak. Empty if there was none.
  std::string violation;
  uint64_t backend_calls = 0;
  std::optional<ForwardingBackend::Call> failed_call;
  // How much the program did, which shows that it is not refused at every step.
  uint64_t bytes_compared = 0;
  uint64_t steps_refused = 0;
  uint64_t pauses = 0;
};

Outcome Execute(const Program& program, const Conditions& conditions = {});

// The shortest failing program that shrinking finds, and its violation. REQUIRES: `program` fails.
std::string Explain(const Program& program, const Conditions& conditions = {});

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_STRESS_RANDOM_EXECUTE_H_
