// How the library reports a problem that it has worked around, such as using pageable memory
// because pinning was refused.

#ifndef TIDEGATE_BASE_WARNING_H_
#define TIDEGATE_BASE_WARNING_H_

#include <cstdio>
#include <functional>
#include <string_view>

namespace tidegate {

// A sink may be called on any thread, and must not call back into the library.
using WarningSink = std::function<void(std::string_view message)>;

inline void WarnOnStandardError(std::string_view message) {
  std::fprintf(stderr, "tidegate: warning: %.*s\n", static_cast<int>(message.size()),
               message.data());
}

}  // namespace tidegate

#endif  // TIDEGATE_BASE_WARNING_H_
