// Reads the switches in the environment. Thread-safe while nobody changes the environment.

#ifndef TIDEGATE_RUNTIME_INTERNAL_ENVIRONMENT_H_
#define TIDEGATE_RUNTIME_INTERNAL_ENVIRONMENT_H_

#include "absl/status/statusor.h"

namespace tidegate::internal {

// Whether the variable is 1 rather than 0, or `otherwise` if it is unset or empty. Any other value
// is refused, since a run that ignored a misspelt switch would pass for one that obeyed it.
absl::StatusOr<bool> EnvironmentSwitch(const char* name, bool otherwise);

}  // namespace tidegate::internal

#endif  // TIDEGATE_RUNTIME_INTERNAL_ENVIRONMENT_H_
