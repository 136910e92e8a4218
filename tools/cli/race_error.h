// Fails a subcommand if the race checker found anything. The checker has printed the races itself.

#ifndef TIDEGATE_TOOLS_CLI_RACE_ERROR_H_
#define TIDEGATE_TOOLS_CLI_RACE_ERROR_H_

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::tools {

inline absl::Status FailOnRaces(const Runtime& runtime) {
  const uint64_t races = runtime.checker() == nullptr ? 0 : runtime.checker()->races();
  if (races == 0) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the checker found ", races, races == 1 ? " race" : " races"));
}

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CLI_RACE_ERROR_H_
