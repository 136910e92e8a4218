// Keeps the memory of a destroyed pool or arena until the work on it is complete, and then gives it
// back.
//
// That memory still counts against the budget, so this is a BudgetClient that requests can wait
// for. Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_DEFERRED_UNMAP_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_DEFERRED_UNMAP_H_

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/memory/internal/pool/backing.h"
#include "tidegate/memory/internal/pool/budget_state.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class DeferredUnmap final : public BudgetClient {
 public:
  using Pieces = std::vector<std::span<std::byte>>;

  // Gives `pieces` back and credits `budget` once `fence` is complete. It does not block.
  static void Schedule(const std::shared_ptr<SyncManager>& sync,
                       std::shared_ptr<BudgetState> budget, std::unique_ptr<Backing> backing,
                       Pieces pieces, const Fence& fence);

  DeferredUnmap(const std::shared_ptr<SyncManager>& sync, std::shared_ptr<BudgetState> budget,
                std::unique_ptr<Backing> backing, Pieces pieces, Fence fence);

  absl::StatusOr<Bytes> Shrink(Bytes wanted) override;
  Bytes Releasable() override;
  void AddUsage(Usage& usage) override;

 private:
  // REQUIRES: the fence is complete.
  Bytes GiveBack();

  // The reference is weak, because the manager's queue of releases owns this object.
  const std::weak_ptr<SyncManager> sync_;
  const std::shared_ptr<BudgetState> budget_;
  const Fence fence_;

  Mutex mu_;
  std::unique_ptr<Backing> backing_ ABSL_GUARDED_BY(mu_);
  Pieces pieces_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_DEFERRED_UNMAP_H_
