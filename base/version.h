// The library's version. The packages and the command take theirs from here.
#ifndef TIDEGATE_BASE_VERSION_H_
#define TIDEGATE_BASE_VERSION_H_

#include <string_view>

namespace tidegate {

inline constexpr std::string_view kVersion = "0.1.0";

}  // namespace tidegate

#endif  // TIDEGATE_BASE_VERSION_H_
