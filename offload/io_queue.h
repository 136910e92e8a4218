// Asynchronous reads of files.
//
// A few threads make blocking reads, so that the disk always has several to work on. Reads start
// in the order of submission and may end in any. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_IO_QUEUE_H_
#define TIDEGATE_OFFLOAD_IO_QUEUE_H_

#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/file.h"

namespace tidegate {

class IoQueue {
  struct Private {};

 public:
  struct Read {
    std::shared_ptr<const File> file;
    uint64_t offset = 0;
    // Must stay valid until `done` is called.
    std::span<std::byte> buffer;
    // Called once, on one of the queue's threads, with the result of File::Read().
    absl::AnyInvocable<void(absl::Status) &&> done;
  };

  // Up to `depth` reads are with the disk at once. REQUIRES: depth > 0.
  static absl::StatusOr<std::unique_ptr<IoQueue>> Create(size_t depth);

  explicit IoQueue(Private) {}
  IoQueue(const IoQueue&) = delete;
  IoQueue& operator=(const IoQueue&) = delete;
  // Finishes every read that was submitted.
  ~IoQueue();

  // Returns at once.
  void Submit(Read read);

 private:
  void Work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Read> waiting_;  // Guarded by mutex_.
  bool stopping_ = false;     // Guarded by mutex_.
  std::vector<std::thread> threads_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_IO_QUEUE_H_
