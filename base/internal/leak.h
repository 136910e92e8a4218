// Keeps an object alive for ever, because work that may still be running uses what it owns.

#ifndef TIDEGATE_BASE_INTERNAL_LEAK_H_
#define TIDEGATE_BASE_INTERNAL_LEAK_H_

#include <atomic>
#include <memory>
#include <utility>

namespace tidegate::internal {

// The object stays reachable from a static list, so leak checkers report only unintended leaks.
// Leak() takes no lock, so the child of a fork can call it.
template <typename T>
void Leak(T object) {
  struct Leaked {
    T object;
    Leaked* earlier = nullptr;
  };
  static std::atomic<Leaked*> newest = nullptr;
  Leaked* const leaked = std::make_unique<Leaked>(Leaked{std::move(object)}).release();
  leaked->earlier = newest.exchange(leaked);
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_BASE_INTERNAL_LEAK_H_
