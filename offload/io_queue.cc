#include "tidegate/offload/io_queue.h"

#include <pthread.h>

#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tidegate {

absl::StatusOr<std::unique_ptr<IoQueue>> IoQueue::Create(size_t depth) {
  auto queue = std::make_unique<IoQueue>(Private{});
  try {
    while (queue->threads_.size() < depth)
      queue->threads_.emplace_back(&IoQueue::Work, queue.get());
  } catch (const std::system_error& error) {
    return absl::UnavailableError(
        absl::StrCat("cannot start a thread to read files: ", error.what()));
  }
  return queue;
}

IoQueue::~IoQueue() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void IoQueue::Submit(Read read) {
  {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(read));
  }
  changed_.notify_one();
}

void IoQueue::Work() {
  pthread_setname_np(pthread_self(), "tidegate-io");
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    Read read = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    std::move(read.done)(read.file->Read(read.offset, read.buffer));
  }
}

}  // namespace tidegate
