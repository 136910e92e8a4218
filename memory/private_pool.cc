#include "tidegate/memory/private_pool.h"

#include <utility>

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/pool/allocator.h"

namespace tidegate {

PrivatePool::PrivatePool(Pool pool, StreamHandle stream)
    : pool_(std::move(pool)), stream_(stream) {}

absl::StatusOr<std::shared_ptr<const UntrackedWork>> PrivatePool::CurrentWork() {
  TG_RETURN_IF_ERROR(pool_.allocator_->process().Check());
  const internal::MutexLock lock(mu_);
  if (work_ == nullptr) {
    TG_ASSIGN_OR_RETURN(UntrackedWork work, UntrackedWork::Begin(pool_.allocator_->sync()));
    work_ = std::make_shared<UntrackedWork>(std::move(work));
  }
  return work_;
}

absl::StatusOr<Allocation> PrivatePool::Allocate(Bytes size, const AllocateOptions& options) {
  TG_ASSIGN_OR_RETURN(const auto work, CurrentWork());
  return pool_.allocator_->AllocatePrivately(size, {.graph = work->point()}, stream_, options);
}

absl::StatusOr<Allocation> PrivatePool::AllocateAt(std::byte* address, Bytes size,
                                                   const AllocateOptions& options) {
  TG_ASSIGN_OR_RETURN(const auto work, CurrentWork());
  return pool_.allocator_->AllocateAt(address, size, work->point(), stream_, options);
}

absl::Status PrivatePool::Free(const Allocation& allocation, std::source_location where) {
  // An allocation from before the last Release() may have been used since.
  TG_ASSIGN_OR_RETURN(const auto work, CurrentWork());
  return pool_.allocator_->FreeWithUsers(allocation, work->point(), where);
}

void PrivatePool::Release() {
  if (!pool_.allocator_->process().valid()) return;
  std::shared_ptr<const UntrackedWork> finished;
  const internal::MutexLock lock(mu_);
  finished.swap(work_);
}

std::vector<BlockInfo> PrivatePool::Blocks() {
  const auto work = CurrentWork();
  if (!work.ok()) return {};
  std::vector<BlockInfo> blocks = pool_.Blocks();
  std::erase_if(blocks, [&](const BlockInfo& block) { return block.owner != (*work)->point(); });
  return blocks;
}

}  // namespace tidegate
