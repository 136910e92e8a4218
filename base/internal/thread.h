// Starts a named thread without throwing.

#ifndef TIDEGATE_BASE_INTERNAL_THREAD_H_
#define TIDEGATE_BASE_INTERNAL_THREAD_H_

#include <string_view>
#include <thread>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"

namespace tidegate::internal {

// The name shows in debuggers and `top`, cut to Linux's limit of 15 characters. If the system has
// no thread to give, the result is kUnavailable and `body` is destroyed without having run.
absl::StatusOr<std::thread> StartThread(std::string_view name, absl::AnyInvocable<void() &&> body);

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_THREAD_H_
