// Carries out, in one direction, the transfers that no stream can: with files and pageable memory.
//
// Each transfer is a point of a host timeline. One thread takes them in order, waits for the work
// that each must follow, and hands it to the disk in pieces without waiting for those. The disk
// reads and writes the memory in place if the processor can reach it and it lies in its pages as
// the bytes do in the file's. Otherwise they pass through a staging buffer. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_IO_WORKER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_IO_WORKER_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/io/io_queue.h"
#include "tidegate/offload/internal/host/home.h"
#include "tidegate/offload/internal/host/staging.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

struct Transfer {
  Home home;
  std::span<std::byte> memory;
  // Whether the processor can reach `memory`.
  bool accessible = false;
  std::string label;
  Fence after;
  // The write-backs that filled the home, if they may have failed. Their failure is then its own.
  absl::InlinedVector<std::shared_ptr<const Transfer>, 1> sources;
  // Memory around `memory` that nothing else uses, so that the disk can transfer whole pages.
  std::span<std::byte> block;
  // Whether the rest of the home's last page is unused, and may be written too.
  bool owns_last_page = false;

  Point done;
  // Only the worker may touch it until `done` is complete.
  absl::Status status;
};

class IoWorker {
 public:
  enum class Direction : uint8_t { kFromHome, kToHome };

  IoWorker(SyncManager& sync, int device, Staging& staging, Direction direction)
      : sync_(sync),
        device_(device),
        staging_(staging),
        to_home_(direction == Direction::kToHome) {}
  IoWorker(const IoWorker&) = delete;
  IoWorker& operator=(const IoWorker&) = delete;
  // Transfers that have not begun are cancelled.
  ~IoWorker();

  // Returns at once.
  absl::StatusOr<std::shared_ptr<const Transfer>> Start(Transfer transfer) ABSL_LOCKS_EXCLUDED(mu_);

 private:
  class Job;

  absl::Status SetUp(bool needs_stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Work() ABSL_LOCKS_EXCLUDED(mu_);
  // Blocks until the work that the transfer must follow is complete.
  absl::Status AwaitTurn(const Fence& after) ABSL_LOCKS_EXCLUDED(mu_);
  absl::Status Dispatch(const std::shared_ptr<Job>& job);
  // Each submits one request for the transfer's bytes from `at` on, and returns how many of them it
  // covers. The first returns zero if those bytes cannot be transferred in place.
  Bytes SubmitInPlace(const std::shared_ptr<Job>& job, const std::shared_ptr<File>& file, Bytes at);
  absl::StatusOr<Bytes> SubmitStaged(const std::shared_ptr<Job>& job,
                                     const std::shared_ptr<File>& file, Bytes at);
  // Blocks until the copy is complete.
  absl::Status CopyNow(void* to, const void* from, Bytes size, bool accessible);
  absl::StatusOr<std::shared_ptr<File>> FileOf(const Home& home);

  SyncManager& sync_;
  const int device_;
  Staging& staging_;
  const bool to_home_;

  // Each is set once, under mu_, before the first transfer that needs it is queued.
  HostTimeline timeline_;
  Stream stream_;
  std::thread thread_;

  // Only the thread uses these.
  std::unique_ptr<IoQueue> io_;
  absl::flat_hash_map<std::shared_ptr<const FileInfo>, std::shared_ptr<File>> open_files_;

  Mutex mu_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Transfer>> waiting_ ABSL_GUARDED_BY(mu_);
  // Jobs that have begun and not ended.
  size_t in_flight_ ABSL_GUARDED_BY(mu_) = 0;
  std::atomic<bool> stopping_ = false;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_IO_WORKER_H_
