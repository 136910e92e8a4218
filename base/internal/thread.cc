#include "tidegate/base/internal/thread.h"

#include <pthread.h>

#include <string>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {

absl::StatusOr<std::thread> StartThread(std::string_view name, absl::AnyInvocable<void() &&> body) {
  constexpr size_t kLongestName = 15;
  try {
    return std::thread(
        [title = std::string(name.substr(0, kLongestName)), body = std::move(body)]() mutable {
          pthread_setname_np(pthread_self(), title.c_str());
          std::move(body)();
        });
  } catch (const std::system_error& error) {
    return absl::UnavailableError(absl::StrCat("cannot start the thread ", name, ": ", error.what(),
                                               ". Raise `ulimit -u`, or use fewer threads."));
  }
}

}  // namespace tidegate::internal
