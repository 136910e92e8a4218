// The one wording of "too small", which every subcommand uses and scripts may read.

#ifndef TIDEGATE_TOOLS_BUDGET_ERROR_H_
#define TIDEGATE_TOOLS_BUDGET_ERROR_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/bytes.h"

namespace tidegate::tools {

inline absl::Status BudgetTooSmall(Bytes budget, Bytes smallest, std::string_view cause) {
  // Sizes are printed rounded, so two that are close would read as one.
  const bool alike = absl::StrCat(budget) == absl::StrCat(smallest);
  const std::string asked = alike ? absl::StrCat(budget.count(), " B") : absl::StrCat(budget);
  return absl::ResourceExhaustedError(absl::StrCat("budget ", asked, " is too small: ", cause,
                                                   ". The smallest budget that works is ", smallest,
                                                   " (--budget ", smallest.count(), ")."));
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_BUDGET_ERROR_H_
