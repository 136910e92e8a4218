#include "tidegate/torch/pager/paged_storage.h"

#include <string>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/narrowing.h"
#include "tidegate/torch/python.h"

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
  if (!pager_->inherited()) ForgetUnits();
}

std::shared_ptr<const Contents> PagedStorage::ContentsToLease(bool writes,
                                                              std::optional<size_t> slice) {
  const MutexLock lock(mu_);
  if (workers_at_home_ > 0 || !contents_->id()) return nullptr;
  if (exported_) Check(Save());
  written_on_device_ = written_on_device_ || writes;
  return slice ? Slice(*slice) : contents_;
}

std::shared_ptr<const Contents> PagedStorage::contents() const {
  const MutexLock lock(mu_);
  return contents_;
}

void PagedStorage::Divide(size_t slice_size, bool routed, bool is_table) {
  TORCH_CHECK(slice_size == 0 || size_ % slice_size == 0, "slices must divide their storage");
  const MutexLock lock(mu_);
  is_table_ = is_table;
  // Another thread's operator may be counting on the slices that there are.
  if (slice_size_ == 0) slice_size_ = slice_size;
  for (size_t number = 0; routed && number * slice_size_ < size_; ++number) Slice(number);
}

void PagedStorage::PrefetchSlice(size_t slice) {
  if (!CanLoad()) return;
  if (const std::shared_ptr<const Contents> part = ContentsToLease(/*writes=*/false, slice))
    Check(tg_offloader_prefetch(pager_->offloader(), pager_->units().Add({{part}})->id()));
}

bool PagedStorage::ReadRows(size_t row_size, std::span<const uint64_t> rows, void* to) {
  const auto contents = CanLoad() ? ContentsToLease(/*writes=*/false) : nullptr;
  if (contents == nullptr) return false;
  const tg_status status = [&] {
    const WithoutTheGil released;
    return tg_offloader_read_rows(contents->pager().offloader(), *contents->id(), row_size,
                                  rows.data(), rows.size(), to);
  }();
  if (status != TG_FAILED_PRECONDITION) Check(status);
  return status == TG_OK;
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
    ForgetUnits();
    contents_ = std::move(mapped);
    Check(Save());
  } else if (written_on_device_) {
    Check(tg_offloader_flush_storage(owner.offloader(), *contents_->id()));
  }
  written_on_device_ = false;
  exported_ = true;
  return contents_->home_address();
}

const std::shared_ptr<const Contents>& PagedStorage::Slice(size_t number) {
  if (const auto known = slices_.find(number); known != slices_.end()) return known->second;
  const size_t start = number * slice_size_ / kPieceAlignment * kPieceAlignment;
  const std::string name = contents_->name() + "[" + std::to_string(number) + "]";
  auto part = std::make_shared<const Contents>(contents_, name, start,
                                               ((number + 1) * slice_size_) - start);
  pager_->units().Add({{part}});
  return slices_[number] = std::move(part);
}

void PagedStorage::ForgetUnits() {
  UnitTable& units = contents_->pager().units();
  for (const auto& [number, part] : std::exchange(slices_, {})) units.Forget(*part);
  units.Forget(*contents_);
}

tg_status PagedStorage::Save() {
  if (!contents_->id()) return tg_home_trim(contents_->home());
  const tg_storage id = *contents_->id();
  size_t written = 0;
  return tg_offloader_take_writes(contents_->pager().offloader(), &id, 1, &written);
}

}  // namespace tidegate::pytorch
