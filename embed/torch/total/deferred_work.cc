#include "tidegate/torch/total/deferred_work.h"

#include <c10/util/ScopeExit.h>

#include <utility>

#include "tidegate/torch/python.h"

namespace tidegate::pytorch::total {
namespace {

// The work's own operators must not wait for it.
thread_local bool performing = false;

}  // namespace

void DeferredWork::RunAll(Total& total) {
  const std::scoped_lock lock(total.lock());
  while (!performing && !total.deferred().empty()) {
    std::shared_ptr<DeferredWork> work = total.deferred().front();
    // Its storages are released with it, which should not be under the lock.
    total.lock().ReleasedFor([&] { std::exchange(work, nullptr)->Run(); });
  }
}

void DeferredWork::RunFor(Buffer& buffer, Total& total) {
  if (performing || buffer.deferred == nullptr) return;
  std::shared_ptr<DeferredWork> work = buffer.deferred;
  total.lock().ReleasedFor([&] { std::exchange(work, nullptr)->Run(); });
}

void DeferredWork::Defer(std::vector<std::shared_ptr<Buffer>> buffers) {
  buffers_ = std::move(buffers);
  total_.deferred().push_back(shared_from_this());
  for (const std::shared_ptr<Buffer>& buffer : buffers_) {
    buffer->deferred = shared_from_this();
    total_.swapper().Rest(*buffer);
  }
}

void DeferredWork::Run() {
  const WithoutTheGil released;
  const std::scoped_lock alone(running_);
  if (done_) return;
  performing = true;
  const auto end = c10::make_scope_exit([] { performing = false; });
  Perform();
  done_ = true;
  const std::scoped_lock lock(total_.lock());
  std::erase(total_.deferred(), shared_from_this());
  for (const std::shared_ptr<Buffer>& buffer : std::exchange(buffers_, {})) {
    buffer->deferred = nullptr;
    if (buffer->listed) total_.swapper().Rest(*buffer);
  }
}

}  // namespace tidegate::pytorch::total
