#include "tidegate/runtime/internal/environment.h"

#include <cstdlib>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"

namespace tidegate::internal {

absl::StatusOr<bool> EnvironmentSwitch(const char* name, bool otherwise) {
  const char* const variable = std::getenv(name);
  const std::string_view value = variable == nullptr ? "" : variable;
  if (value.empty()) return otherwise;
  if (value == "0" || value == "1") return value == "1";
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is ", Quote(value), ". Set it to 1 or 0."));
}

}  // namespace tidegate::internal
