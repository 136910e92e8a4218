#include "tidegate/torch/pager/paged_storage.h"

#include <utility>

#include "tidegate/torch/errors.h"

namespace tidegate::pytorch {

PagedStorage::PagedStorage(std::shared_ptr<Pager> pager, Kind kind,
                           std::shared_ptr<const Contents> contents)
    : pager_(std::move(pager)),
      kind_(kind),
      size_(contents->size()),
      host_address_(pager_->on_host() ? contents->home_address() : nullptr),
      contents_(std::move(contents)),
      exported_(pager_->on_host()) {}

PagedStorage::~PagedStorage() {
  if (kind_ == Kind::kWeight) pager_->NoteWeightLost();
  // In a forked child, the table's lock may be held by a thread that is not there.
  if (!pager_->inherited()) contents_->pager().units().Forget(*contents_);
}

std::shared_ptr<const Contents> PagedStorage::ContentsToLease(bool writes) {
  const MutexLock lock(mu_);
  if (workers_at_home_ > 0 || !contents_->id()) return nullptr;
  if (exported_) Check(Save());
  written_on_device_ = written_on_device_ || writes;
  return contents_;
}

std::shared_ptr<const Contents> PagedStorage::contents() const {
  const MutexLock lock(mu_);
  return contents_;
}

void PagedStorage::BeginWorkAtHome() {
  const MutexLock lock(mu_);
  ++workers_at_home_;
}

void PagedStorage::EndWorkAtHome() {
  const MutexLock lock(mu_);
  // After an error the pages stay, and the next lease meets it again.
  if (--workers_at_home_ == 0 && std::exchange(put_away_when_done_, false)) Save();
}

void PagedStorage::PutAway() {
  const MutexLock lock(mu_);
  put_away_when_done_ = workers_at_home_ > 0;
  if (!put_away_when_done_ && exported_) Check(Save());
}

std::byte* PagedStorage::ExportHome() {
  if (host_address_ != nullptr) return host_address_;
  const MutexLock lock(mu_);
  Pager& owner = contents_->pager();
  if (contents_->home() == nullptr) {
    tg_home_info info = {};
    info.struct_size = sizeof(info);
    info.size = size_;
    auto mapped = std::make_shared<const Contents>(
        kind_ == Kind::kWeight ? pager_ : pager_->ScratchPager(), contents_->name(), info);
    Check(tg_home_expect_writes(mapped->home()));
    Check(tg_offloader_read(owner.offloader(), *contents_->id(), mapped->home_address(), size_));
    owner.units().Forget(*std::exchange(contents_, std::move(mapped)));
    Check(Save());
  } else if (written_on_device_) {
    Check(tg_offloader_flush_storage(owner.offloader(), *contents_->id()));
  }
  written_on_device_ = false;
  exported_ = true;
  return contents_->home_address();
}

tg_status PagedStorage::Save() {
  if (!contents_->id()) return tg_home_trim(contents_->home());
  const tg_storage id = *contents_->id();
  size_t written = 0;
  return tg_offloader_take_writes(contents_->pager().offloader(), &id, 1, &written);
}

}  // namespace tidegate::pytorch
