// The one wording of "too small", which every subcommand uses and scripts may read.

#ifndef TIDEGATE_TOOLS_BUDGET_ERROR_H_
#define TIDEGATE_TOOLS_BUDGET_ERROR_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate::tools {

inline absl::Status BudgetTooSmall(Bytes budget, Bytes smallest, std::string_view cause) {
  // Sizes are printed rounded, so two that are close would read as one.
  const bool alike = absl::StrCat(budget) == absl::StrCat(smallest);
  const std::string asked = alike ? absl::StrCat(budget.count(), " B") : absl::StrCat(budget);
  return absl::ResourceExhaustedError(absl::StrCat("budget ", asked, " is too small: ", cause,
                                                   ". The smallest budget that works is ", smallest,
                                                   " (--budget ", smallest.count(), ")."));
}

// For when no budget would help.
inline absl::Status DeviceTooSmall(std::string_view what, const DeviceInfo& device, Bytes needed,
                                   std::string_view cause) {
  return absl::ResourceExhaustedError(absl::StrCat(
      what, " does not fit ", device.name, ", which has ", device.memory, ": ", cause,
      ". Use a larger device, with a budget of at least ", RoundUp(needed, device.granule), "."));
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_BUDGET_ERROR_H_
