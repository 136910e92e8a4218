// The workaround for a driver that batches submissions, as Windows' WDDM does under WSL.
//
// Such a driver may hold a load back until the chance to overlap it with compute is lost. So each
// load and each layer's compute is flushed, and the caller waits for a layer's compute once the
// next load is on its way. TIDEGATE_WDDM_WORKAROUND=1 forces that on, and 0 off. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_WDDM_H_
#define TIDEGATE_OFFLOAD_INTERNAL_WDDM_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class WddmWorkaround {
 public:
  // One that is not active.
  WddmWorkaround() = default;
  static absl::StatusOr<WddmWorkaround> For(SyncManager& sync, int device);

  bool active() const { return sync_ != nullptr; }

  // Both do nothing unless it is active. To answer a query, the driver has to submit its batch.
  absl::Status Flush(Point point) const {
    return active() ? sync_->Query(point).status() : absl::OkStatus();
  }
  absl::Status AwaitCompute(Point point) const {
    return active() ? sync_->HostWait(point) : absl::OkStatus();
  }

 private:
  explicit WddmWorkaround(SyncManager* sync) : sync_(sync) {}

  SyncManager* sync_ = nullptr;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_WDDM_H_
