#include "tidegate/memory/internal/pool/deferred_unmap.h"

#include <utility>

namespace tidegate::internal {

void DeferredUnmap::Schedule(const std::shared_ptr<SyncManager>& sync,
                             std::shared_ptr<BudgetState> budget, std::unique_ptr<Backing> backing,
                             Pieces pieces, const Fence& fence) {
  const auto deferred = std::make_shared<DeferredUnmap>(sync, std::move(budget), std::move(backing),
                                                        std::move(pieces), fence);
  if (sync->Query(fence).value_or(false)) {
    deferred->GiveBack();
    return;
  }
  deferred->budget_->AddClient(deferred);
  sync->ReleaseWhenComplete(fence, [deferred] { deferred->GiveBack(); }).IgnoreError();
}

DeferredUnmap::DeferredUnmap(const std::shared_ptr<SyncManager>& sync,
                             std::shared_ptr<BudgetState> budget, std::unique_ptr<Backing> backing,
                             Pieces pieces, Fence fence)
    : sync_(sync),
      budget_(std::move(budget)),
      fence_(std::move(fence)),
      backing_(std::move(backing)),
      pieces_(std::move(pieces)) {}

absl::StatusOr<Bytes> DeferredUnmap::Shrink(Bytes /*wanted*/) {
  const std::shared_ptr<SyncManager> sync = sync_.lock();
  return sync != nullptr && sync->Query(fence_).value_or(false) ? GiveBack() : Bytes();
}

Bytes DeferredUnmap::Releasable() {
  const std::shared_ptr<SyncManager> sync = sync_.lock();
  if (sync == nullptr) return {};
  for (const Point point : fence_) {
    const PointState state = sync->StateOf(point);
    if (state == PointState::kFailed || state == PointState::kInGraph) return {};
  }
  Usage usage;
  AddUsage(usage);
  return usage.pending;
}

void DeferredUnmap::AddUsage(Usage& usage) {
  const MutexLock lock(mu_);
  for (const std::span<std::byte> piece : pieces_) usage.pending += Bytes(piece.size());
}

Bytes DeferredUnmap::GiveBack() {
  const MutexLock lock(mu_);
  Bytes released;
  for (const std::span<std::byte> piece : std::exchange(pieces_, {})) {
    const Bytes size(piece.size());
    if (backing_->GiveBack(piece.data(), size).ok()) released += size;
  }
  backing_.reset();  // Now, while the service keeps the backend alive.
  budget_->Credit(released);
  return released;
}

}  // namespace tidegate::internal
