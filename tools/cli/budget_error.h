// What the command adds to BudgetTooSmall(), of offload/plan.h, when work does not fit.

#ifndef TIDEGATE_TOOLS_CLI_BUDGET_ERROR_H_
#define TIDEGATE_TOOLS_CLI_BUDGET_ERROR_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate::tools {

// The advice to give BudgetTooSmall().
inline std::string AdviseBudget(Bytes smallest) {
  return absl::StrCat("Use --budget ", smallest.count(), ".");
}

// The error for work that needs more than the device has, so that no budget would help.
inline absl::Status DeviceTooSmall(std::string_view what, const DeviceInfo& device, Bytes needed,
                                   std::string_view cause) {
  return absl::ResourceExhaustedError(absl::StrCat(
      what, " does not fit ", device.name, ", which has ", device.memory, ": ", cause,
      ". Use a larger device, with a budget of at least ", RoundUp(needed, device.granule), "."));
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_BUDGET_ERROR_H_
