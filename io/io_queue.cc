#include "tidegate/io/io_queue.h"

#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <list>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tidegate::internal {
namespace {

bool RingIsWanted() {
  const char* const value = std::getenv("TIDEGATE_IO_URING");  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr || std::string_view(value) != "0";
}

void SetUpThread(const char* name) {
  pthread_setname_np(pthread_self(), name);
  // A write past a limit that was lowered after the file grew is then only an error.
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
  try {
    if (queue->uses_ring()) queue->threads_.emplace_back(&IoQueue::DriveRing, queue.get());
    for (size_t i = 0; i < depth; ++i) queue->threads_.emplace_back(&IoQueue::Work, queue.get());
  } catch (const std::system_error& error) {
    return absl::UnavailableError(
        absl::StrCat("cannot start a thread to read and write files: ", error.what()));
  }
  return queue;
}

IoQueue::~IoQueue() {
  {
    std::unique_lock lock(mutex_);
    idle_.wait(lock, [this] { return unfinished_ == 0; });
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
  const std::scoped_lock lock(mutex_);
  ++unfinished_;
  (to_ring ? for_ring_ : for_workers_).push_back(std::move(request));
  if (to_ring) {
    ring_->Wake();
  } else {
    work_changed_.notify_one();
  }
}

void IoQueue::DriveRing() {
  SetUpThread("tidegate-ring");
  std::list<Request> started;
  while (true) {
    const std::vector<IoRing::Result> results = ring_->Wait();
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    std::vector<Request> whole;
    for (const auto& [tag, moved] : results) {
      Request rest = std::move(*static_cast<Request*>(tag));
      started.remove_if([ended = tag](const Request& request) { return &request == ended; });
      rest.offset += moved;
      rest.buffer = rest.buffer.subspan(moved);
      if (rest.buffer.empty()) {
        whole.push_back(std::move(rest));
      } else {
        for_workers_.push_back(std::move(rest));
        work_changed_.notify_one();
      }
    }
    for (; started.size() < depth_ && !for_ring_.empty(); for_ring_.pop_front()) {
      Request& next = started.emplace_back(std::move(for_ring_.front()));
      ring_->Add(next.file->DescriptorFor(next.offset, next.buffer), next.offset, next.buffer,
                 next.write, &next);
    }
    if (whole.empty()) continue;
    lock.unlock();
    ring_->Start();
    // Not on a worker: a second thread that is awake takes a second core, and that from compute.
    for (Request& request : whole) Finish(std::move(request));
    lock.lock();
    unfinished_ -= whole.size();
    if (unfinished_ == 0) idle_.notify_all();
  }
}

void IoQueue::Work() {
  SetUpThread("tidegate-io");
  std::unique_lock lock(mutex_);
  while (true) {
    work_changed_.wait(lock, [this] { return stopping_ || !for_workers_.empty(); });
    if (stopping_) return;
    Request request = std::move(for_workers_.front());
    for_workers_.pop_front();
    lock.unlock();
    Finish(std::move(request));
    lock.lock();
    if (--unfinished_ == 0) idle_.notify_all();
  }
}

}  // namespace tidegate::internal
