// Carries out, in one direction, the transfers that no stream can: with files and pageable memory.
//
// Each is a point of a host timeline. A thread takes them in order, waits for what each must follow
// and hands it to the disk in pieces, without waiting for those. Where the processor can reach the
// memory and the bytes are aligned, the disk reads or writes it in place. One thread at a time may
// call it.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MOVER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MOVER_H_

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/io/io_queue.h"
#include "tidegate/offload/internal/host/home_allocator.h"
#include "tidegate/offload/internal/host/staging.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

struct Transfer {
  Home home;
  std::span<std::byte> memory;
  // Whether the processor can reach `memory`.
  bool accessible = false;
  // It must outlive the transfer.
  std::string_view label;
  Fence after;
  // The transfer that filled the home, if it may have failed.
  std::shared_ptr<const Transfer> source;

  Point done;
  // It is the mover's until `done` is complete.
  absl::Status status;
};

class Mover {
 public:
  enum class Direction : uint8_t { kFromHome, kToHome };

  Mover(SyncManager& sync, int device, Staging& staging, Direction direction)
      : sync_(sync),
        device_(device),
        staging_(staging),
        to_home_(direction == Direction::kToHome) {}
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  // Transfers that have not begun are cancelled.
  ~Mover();

  // Returns at once.
  absl::StatusOr<std::shared_ptr<const Transfer>> Start(Transfer transfer);

 private:
  class Job;

  absl::Status SetUp(bool needs_stream);
  void Work();
  absl::Status Dispatch(const std::shared_ptr<Job>& job);
  // The part of the transfer from `at` on that one request can take. Returns its size.
  absl::StatusOr<Bytes> SubmitPiece(const std::shared_ptr<Job>& job,
                                    const std::shared_ptr<File>& file, Bytes at);
  // Blocks until the copy is complete.
  absl::Status CopyNow(void* to, const void* from, Bytes size, bool accessible);
  absl::StatusOr<std::shared_ptr<File>> FileOf(const Home& home);

  SyncManager& sync_;
  const int device_;
  Staging& staging_;
  const bool to_home_;

  // Made by the first transfer that needs them.
  HostTimeline timeline_;
  Stream stream_;
  std::unique_ptr<IoQueue> io_;
  // The thread's alone.
  absl::flat_hash_map<std::shared_ptr<const FileInfo>, std::shared_ptr<File>> open_files_;

  std::mutex mu_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Transfer>> waiting_;  // Guarded by mu_.
  std::atomic<bool> stopping_ = false;             // Written under mu_.
  std::thread thread_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MOVER_H_
