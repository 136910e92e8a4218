#include "tidegate/io/io_queue.h"

#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <list>
#include <string_view>
#include <utility>

#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

bool RingIsWanted() {
  const char* const value = std::getenv("TIDEGATE_IO_URING");  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr || std::string_view(value) != "0";
}

// If the file size limit is lowered after a file has grown, a write past the limit raises SIGXFSZ.
// With that signal blocked, the write only fails.
void BlockFileSizeSignal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void Finish(IoQueue::Request request) {
  request.done(request.write ? request.file->Write(request.offset, request.buffer)
                             : request.file->Read(request.offset, request.buffer));
}

}  // namespace

absl::StatusOr<std::unique_ptr<IoQueue>> IoQueue::Create(size_t depth) {
  auto queue = std::make_unique<IoQueue>(Private{}, depth);
  if (RingIsWanted()) queue->ring_ = IoRing::Create(depth);
  IoQueue* const self = queue.get();
  if (queue->uses_ring()) {
    TG_ASSIGN_OR_RETURN(std::thread driver,
                        StartThread("tidegate-ring", [self] { self->DriveRing(); }));
    queue->threads_.push_back(std::move(driver));
  }
  for (size_t i = 0; i < depth; ++i) {
    TG_ASSIGN_OR_RETURN(std::thread worker, StartThread("tidegate-io", [self] { self->Work(); }));
    queue->threads_.push_back(std::move(worker));
  }
  return queue;
}

IoQueue::~IoQueue() {
  {
    const MutexLock lock(mutex_);
    while (unfinished_ > 0) mutex_.Wait(idle_);
    stopping_ = true;
  }
  work_changed_.notify_all();
  if (uses_ring()) ring_->Wake();
  for (std::thread& thread : threads_) thread.join();
}

void IoQueue::Submit(Request request) {
  // A worker will refuse a write that is out of bounds; the ring would make it.
  const bool to_ring =
      uses_ring() &&
      (!request.write || request.file->IsWritable(request.offset, Bytes(request.buffer.size())));
  const MutexLock lock(mutex_);
  ++unfinished_;
  (to_ring ? for_ring_ : for_workers_).push_back(std::move(request));
  if (to_ring) {
    ring_->Wake();
  } else {
    work_changed_.notify_one();
  }
}

void IoQueue::DriveRing() {
  BlockFileSizeSignal();
  // This much keeps a fast disk busy. More only delays the oldest request, on a disk that completes
  // its requests in batches, as virtual ones do.
  constexpr Bytes kMostInFlight = 8_MiB;
  std::list<Request> started;
  Bytes in_flight;
  while (true) {
    const std::vector<IoRing::Result> results = ring_->Wait();
    MutexLock lock(mutex_);
    if (stopping_) return;
    std::vector<Request> whole;
    for (const auto& [tag, moved] : results) {
      Request rest = std::move(*static_cast<Request*>(tag));
      started.remove_if([ended = tag](const Request& request) { return &request == ended; });
      in_flight -= Bytes(rest.buffer.size());
      rest.offset += moved;
      rest.buffer = rest.buffer.subspan(moved);
      if (rest.buffer.empty()) {
        whole.push_back(std::move(rest));
      } else {
        for_workers_.push_back(std::move(rest));
        work_changed_.notify_one();
      }
    }
    for (; started.size() < depth_ && in_flight < kMostInFlight && !for_ring_.empty();
         for_ring_.pop_front()) {
      Request& next = started.emplace_back(std::move(for_ring_.front()));
      in_flight += Bytes(next.buffer.size());
      ring_->Add(next.file->DescriptorFor(next.offset, next.buffer), next.offset, next.buffer,
                 next.write, &next);
    }
    if (whole.empty()) continue;
    lock.Unlock();
    ring_->Start();
    // The callbacks run here, because waking a worker for them would take a core from compute.
    for (Request& request : whole) Finish(std::move(request));
    lock.Lock();
    unfinished_ -= whole.size();
    if (unfinished_ == 0) idle_.notify_all();
  }
}

void IoQueue::Work() {
  BlockFileSizeSignal();
  MutexLock lock(mutex_);
  while (true) {
    while (!stopping_ && for_workers_.empty()) mutex_.Wait(work_changed_);
    if (stopping_) return;
    Request request = std::move(for_workers_.front());
    for_workers_.pop_front();
    lock.Unlock();
    Finish(std::move(request));
    lock.Lock();
    if (--unfinished_ == 0) idle_.notify_all();
  }
}

}  // namespace tidegate::internal
