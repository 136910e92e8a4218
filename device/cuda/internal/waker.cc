#include "tidegate/device/cuda/internal/waker.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <thread>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/thread.h"

namespace tidegate::internal {
namespace {

// The most events of one device that are waited for at once. The poller predicts any others.
constexpr size_t kMostThreads = 8;

// How long closing waits for threads whose events have not completed.
constexpr absl::Duration kPatience = absl::Milliseconds(250);

}  // namespace

class CudaWaker::Threads : public std::enable_shared_from_this<Threads> {
 public:
  explicit Threads(const CudaContext& context)
      : driver_(context.driver()),
        context_(std::make_unique<CudaContext>(driver_, context.device(), context.name())) {}

  bool Add(CUevent event, absl::AnyInvocable<void() &&> wake) {
    MutexLock lock(mutex_);
    if (closed_ || (waits_.size() == threads_ && !StartOne())) return false;
    waits_.push_back({.event = event, .wake = std::move(wake)});
    lock.Unlock();
    has_work_.notify_one();
    return true;
  }

  bool DeferDestruction(CUevent event) {
    const MutexLock lock(mutex_);
    bool in_use = false;
    for (Wait& wait : waits_) {
      if (wait.event == event) in_use = wait.destroy = true;
    }
    return in_use;
  }

  // Ends the threads and lets go of the context. A thread that is stuck does both later.
  void Close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    has_work_.notify_all();
    mutex_.AwaitFor(ended_, kPatience,
                    [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return threads_ == 0; });
    if (threads_ == 0) context_.reset();
  }

 private:
  struct Wait {
    CUevent event = nullptr;
    absl::AnyInvocable<void() &&> wake;
    bool taken = false;
    bool destroy = false;
  };

  bool StartOne() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (threads_ == kMostThreads) return false;
    const absl::StatusOr<CUcontext> context = context_->Get();
    if (!context.ok()) return false;
    absl::StatusOr<std::thread> thread = StartThread(
        "tidegate-waker", [self = shared_from_this(), context = *context] { self->Run(context); });
    if (!thread.ok()) return false;
    thread->detach();
    ++threads_;
    return true;
  }

  // Makes a driver call, unless the process has begun to exit.
  template <typename Pointer, typename Argument>
  static bool Call(const CudaFunction<Pointer>& function, Argument argument) {
    return CheckProcessMayUseCuda().ok() && function.call(argument) == CUDA_SUCCESS;
  }

  void Run(CUcontext context) {
    // The thread is set up once and for all, because the driver may be gone when a wait returns. In
    // the default capture mode, a wait would break a graph capture on any thread.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const bool usable = Call(driver_.ThreadExchangeStreamCaptureMode, &mode) &&
                        Call(driver_.CtxPushCurrent, context);
    const MutexLock lock(mutex_);
    while (true) {
      const auto wait = std::ranges::find(waits_, false, &Wait::taken);
      if (wait == waits_.end()) {
        if (closed_) break;
        mutex_.Wait(has_work_);
        continue;
      }
      wait->taken = true;
      CUevent event = wait->event;
      // An error only makes the wake-up early. The query that follows it reports a failed device.
      if (usable) Unlocked(mutex_, [&] { Call(driver_.EventSynchronize, event); });
      Wait done = std::move(*wait);
      waits_.erase(wait);
      const bool last_user = std::ranges::find(waits_, event, &Wait::event) == waits_.end();
      Unlocked(mutex_, [&] {
        if (usable && done.destroy && last_user) Call(driver_.EventDestroy, event);
        std::exchange(done.wake, nullptr)();
      });
    }
    --threads_;
    ended_.notify_all();
  }

  const CudaDriver driver_;

  Mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable ended_;
  std::unique_ptr<CudaContext> context_ ABSL_GUARDED_BY(mutex_);
  // There are never more waits than threads.
  std::list<Wait> waits_ ABSL_GUARDED_BY(mutex_);
  size_t threads_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

CudaWaker::CudaWaker(const CudaContext& context) : threads_(std::make_shared<Threads>(context)) {
  Watch(*this);
}

CudaWaker::~CudaWaker() {
  Unwatch(*this);
  if (process_.valid()) {
    threads_->Close();
  } else {
    Leak(std::move(threads_));
  }
}

bool CudaWaker::Add(CUevent event, absl::AnyInvocable<void() &&> wake) {
  return process_.valid() && threads_->Add(event, std::move(wake));
}

bool CudaWaker::DeferDestruction(CUevent event) {
  return process_.valid() && threads_->DeferDestruction(event);
}

void CudaWaker::OnExit() { threads_->Close(); }

}  // namespace tidegate::internal
