// Asynchronous reads and writes of files.
//
// One thread keeps an io_uring full, and runs the callbacks while the next requests are with the
// disk. Workers finish, with blocking calls, whatever the ring left undone. Where there is no ring,
// or TIDEGATE_IO_URING is 0, that is the whole request. Requests start in the order of submission
// and may end in any. A callback must not wait for another. Thread-safe.

#ifndef TIDEGATE_IO_IO_QUEUE_H_
#define TIDEGATE_IO_IO_QUEUE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/io/file.h"
#include "tidegate/io/io_ring.h"

namespace tidegate::internal {

class IoQueue {
  struct Private {};

 public:
  struct Request {
    std::shared_ptr<File> file;
    uint64_t offset = 0;
    // Must stay valid until `done` is called.
    std::span<std::byte> buffer;
    bool write = false;
    // Called once, on one of the queue's threads, with the result of File::Read() or Write(), and
    // then destroyed. It may block briefly, and may submit.
    absl::AnyInvocable<void(const absl::Status&)> done;
  };

  // Up to `depth` requests are with the disk at once. REQUIRES: depth > 0.
  static absl::StatusOr<std::unique_ptr<IoQueue>> Create(size_t depth);

  IoQueue(Private, size_t depth) : depth_(depth) {}
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  // Finishes every request that was submitted.
  ~IoQueue();

  // Returns at once.
  void Submit(Request request);

  bool uses_ring() const { return ring_ != nullptr; }

 private:
  void DriveRing();
  void Work();

  const size_t depth_;
  std::unique_ptr<IoRing> ring_;
  std::vector<std::thread> threads_;

  Mutex mutex_;
  std::condition_variable work_changed_;
  std::condition_variable idle_;
  std::deque<Request> for_ring_ ABSL_GUARDED_BY(mutex_);
  std::deque<Request> for_workers_ ABSL_GUARDED_BY(mutex_);
  size_t unfinished_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_IO_QUEUE_H_
