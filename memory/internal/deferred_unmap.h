// The memory of a pool or arena that is gone, until the work on it is complete.
//
// It still counts against the budget, so a request must be able to wait for it. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_DEFERRED_UNMAP_H_
#define TIDEGATE_MEMORY_INTERNAL_DEFERRED_UNMAP_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/memory/internal/backing.h"
#include "tidegate/memory/internal/budget_state.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class DeferredUnmap final : public BudgetClient {
 public:
  using Pieces = std::vector<std::span<std::byte>>;

  // Gives `pieces` back and credits `ledger` once `fence` is complete. It does not block.
  static void Leave(const std::shared_ptr<SyncManager>& sync, std::shared_ptr<BudgetState> ledger,
                    std::unique_ptr<Backing> backing, Pieces pieces, const Fence& fence);

  DeferredUnmap(const std::shared_ptr<SyncManager>& sync, std::shared_ptr<BudgetState> ledger,
                std::unique_ptr<Backing> backing, Pieces pieces, Fence fence);

  absl::StatusOr<Bytes> Shrink(Bytes wanted) override;
  Bytes Releasable() override;
  void AddUsage(Usage& usage) override;

 private:
  // REQUIRES: the fence is complete.
  Bytes GiveBack();

  // Weak, because the service's queue of releases owns this.
  const std::weak_ptr<SyncManager> sync_;
  const std::shared_ptr<BudgetState> ledger_;
  const Fence fence_;

  std::mutex mu_;
  std::unique_ptr<Backing> backing_;  // Guarded by mu_.
  Pieces pieces_;                     // Guarded by mu_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_DEFERRED_UNMAP_H_
