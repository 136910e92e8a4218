// What a SwapSpace's slots share: homes, a stream and a worker for each direction, and the timing
// of stalls. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SWAP_SWAP_CHANNEL_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SWAP_SWAP_CHANNEL_H_

#include <memory>
#include <optional>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/scheduler/io_worker.h"
#include "tidegate/offload/internal/swap/home_cache.h"
#include "tidegate/offload/internal/timing/stall_timer.h"
#include "tidegate/offload/swap_space.h"

namespace tidegate::internal {

class SwapChannel {
 public:
  // A copy that has begun. One on a stream has no `transfer`, since it fails only with the device.
  struct Started {
    Point done;
    std::shared_ptr<const Transfer> transfer;
  };

  static absl::StatusOr<std::shared_ptr<SwapChannel>> Create(Runtime& runtime,
                                                             const MappedHomes& homes);

  SwapChannel(Runtime& runtime, const MappedHomes& homes, std::shared_ptr<HomeAllocator> allocator);
  SwapChannel(const SwapChannel&) = delete;
  SwapChannel& operator=(const SwapChannel&) = delete;
  ~SwapChannel();

  SyncManager& sync() const { return *sync_; }
  HomeAllocator& allocator() const { return *allocator_; }
  HomeCache& homes() { return cache_; }

  absl::StatusOr<Started> Start(IoWorker::Direction direction, Transfer transfer);
  // Calls `wait`, and counts the time for which it holds up the stream, or with none the host.
  absl::Status Stall(const std::optional<Stream>& stream, absl::FunctionRef<absl::Status()> wait);
  void NextPass(const std::optional<Stream>& stream);
  SwapStats stats() const;

 private:
  const std::shared_ptr<SyncManager> sync_;
  const bool on_host_;
  const MappedHomes mapped_;
  const std::shared_ptr<HomeAllocator> allocator_;
  HomeCache cache_;
  IoWorker loader_;
  IoWorker storer_;
  // Set by Create(), on a GPU.
  Stream load_stream_;
  Stream store_stream_;

  mutable Mutex mu_;
  StallTimer timer_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SWAP_SWAP_CHANNEL_H_
