#include "tidegate/offload/internal/host/pin_table.h"

#include "absl/strings/str_cat.h"
#include "tidegate/offload/internal/host/forks.h"

namespace tidegate::internal {

struct PinTable::Holder {
  ~Holder() {
    const MutexLock lock(table->mu_);
    if (--table->counts_[extent.get()] > 0) return;
    table->counts_.erase(extent.get());
    table->sync_->backend().Unpin(extent->view(), extent->size()).IgnoreError();
  }

  const std::shared_ptr<PinTable> table;
  const std::shared_ptr<const Extent> extent;
};

std::shared_ptr<const void> PinTable::Pin(std::shared_ptr<const Extent> extent) {
  MutexLock lock(mu_);
  const absl::Status status = counts_.contains(extent.get())
                                  ? absl::OkStatus()
                                  : sync_->backend().Pin(extent->view(), extent->size());
  if (status.ok()) ++counts_[extent.get()];
  lock.Unlock();
  if (status.ok())
    return ShareInThisProcess(std::make_unique<Holder>(shared_from_this(), std::move(extent)));
  if (!warned_.exchange(true)) {
    sync_->options().warn(absl::StrCat(
        "going on with pageable homes, which can make copies slower: ", status.message()));
  }
  return nullptr;
}

}  // namespace tidegate::internal
