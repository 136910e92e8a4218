// Helpers for absl::Status, which is how every failure is reported.
//
// The codes that callers act on:
//   kInvalidArgument, kNotFound  bad input
//   kResourceExhausted           does not fit a budget or the device
//   kDeadlineExceeded            a wait passed its timeout; it may be tried again
//   kAborted                     a device or stream failed, and stays failed

#ifndef TIDEGATE_BASE_STATUS_H_
#define TIDEGATE_BASE_STATUS_H_

#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tidegate {

// The same code, with the message "<context>: <message>". An OK status stays OK.
absl::Status WithContext(const absl::Status& status, std::string_view context);

}  // namespace tidegate

// Returns from the enclosing function if `expression`, an absl::Status, is an error.
#define TG_RETURN_IF_ERROR(expression)                                       \
  do {                                                                       \
    if (absl::Status tg_status = (expression); !tg_status.ok()) [[unlikely]] \
      return tg_status;                                                      \
  } while (false)

// Moves the value of an absl::StatusOr into `target`, or returns its error.
#define TG_ASSIGN_OR_RETURN(target, ...) \
  TG_INTERNAL_ASSIGN_OR_RETURN(TG_INTERNAL_JOIN(tg_result_, __LINE__), target, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define TG_INTERNAL_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                            \
  if (!result.ok()) [[unlikely]]                          \
    return std::move(result).status();                    \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define TG_INTERNAL_JOIN(a, b) TG_INTERNAL_PASTE(a, b)
#define TG_INTERNAL_PASTE(a, b) a##b

#endif  // TIDEGATE_BASE_STATUS_H_
