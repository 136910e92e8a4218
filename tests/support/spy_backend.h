// Counts the calls to a backend, fails chosen ones, and runs a test's code in the middle of others.
//
// That is how a test forces a narrow interleaving: from the backend's side. Thread-safe.

#ifndef TIDEGATE_TESTS_SUPPORT_SPY_BACKEND_H_
#define TIDEGATE_TESTS_SUPPORT_SPY_BACKEND_H_

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <utility>

#include "tidegate/device/forwarding_backend.h"

namespace tidegate::test {

using Call = ForwardingBackend::Call;

class SpyBackend final : public ForwardingBackend {
 public:
  // A hook is given the real call, and may make it or not. It runs under the caller's locks.
  using Hook = std::function<absl::Status(absl::FunctionRef<absl::Status()> forward)>;

  using ForwardingBackend::ForwardingBackend;

  int64_t calls(Call call) const { return calls_[Index(call)]; }
  int64_t calls() const {
    int64_t sum = 0;
    for (const std::atomic<int64_t>& count : calls_) sum += count;
    return sum;
  }

  // Runs `hook` in place of the next call of this kind.
  void OnNext(Call call, Hook hook) {
    const std::scoped_lock lock(mu_);
    hooks_[Index(call)] = std::move(hook);
  }
  void FailNext(Call call, const absl::Status& error) {
    OnNext(call, [error](auto) { return error; });
  }
  // Fails every call of this kind, until this is called again with an OK status.
  void FailEvery(Call call, absl::Status error) {
    const std::scoped_lock lock(mu_);
    errors_[Index(call)] = std::move(error);
  }

 protected:
  absl::Status Around(Call call, absl::FunctionRef<absl::Status()> forward) override {
    ++calls_[Index(call)];
    std::unique_lock lock(mu_);
    TG_RETURN_IF_ERROR(errors_[Index(call)]);
    const Hook hook = std::exchange(hooks_[Index(call)], nullptr);
    lock.unlock();
    return hook ? hook(forward) : forward();
  }

 private:
  static size_t Index(Call call) { return static_cast<size_t>(call); }

  std::array<std::atomic<int64_t>, kCallKinds> calls_{};
  std::mutex mu_;
  std::array<Hook, kCallKinds> hooks_;           // Guarded by mu_.
  std::array<absl::Status, kCallKinds> errors_;  // Guarded by mu_.
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_SUPPORT_SPY_BACKEND_H_
