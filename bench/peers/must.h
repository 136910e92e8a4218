// A benchmark of a call that failed would report a time, and a good one. These end the process.

#ifndef TIDEGATE_BENCH_PEERS_MUST_H_
#define TIDEGATE_BENCH_PEERS_MUST_H_

#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace tidegate::peers {

[[noreturn]] inline void Die(const std::string& why) {
  std::fprintf(stderr, "peers: %s\n", why.c_str());
  std::_Exit(1);
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) [[unlikely]]
    Die(std::string(status.message()));
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_MUST_H_
