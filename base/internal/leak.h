// Keeps an object alive for ever, because work that may still be running uses what it owns.

#ifndef TIDEGATE_BASE_INTERNAL_LEAK_H_
#define TIDEGATE_BASE_INTERNAL_LEAK_H_

#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"

namespace tidegate::internal {

// The object stays reachable, so leak checkers report only the leaks that nobody meant.
template <typename T>
void Leak(T object) {
  struct Leaked {
    std::mutex mu;
    std::vector<std::unique_ptr<T>> objects;  // Guarded by mu.
  };
  static absl::NoDestructor<Leaked> leaked;
  const std::scoped_lock lock(leaked->mu);
  leaked->objects.push_back(std::make_unique<T>(std::move(object)));
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_LEAK_H_
