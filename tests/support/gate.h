// Holds a stream until the test lets it go, so that no test needs to sleep.

#ifndef TIDEGATE_TESTS_SUPPORT_GATE_H_
#define TIDEGATE_TESTS_SUPPORT_GATE_H_

#include <atomic>
#include <memory>

#include "tidegate/device/backend.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {

class Gate {
 public:
  // Work submitted to `stream` from now on waits for Open().
  Gate(Backend& backend, StreamHandle stream) {
    EXPECT_OK(backend.RunOnHost(stream, [open = open_] { open->wait(false); }));
  }
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { Open(); }

  void Open() {
    open_->store(true);
    open_->notify_all();
  }

 private:
  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace tidegate::test

#endif  // TIDEGATE_TESTS_SUPPORT_GATE_H_
