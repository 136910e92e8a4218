#include "tidegate/offload/internal/host/backing_file.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/forks.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<Region>> Region::Create(std::shared_ptr<BackingFile> backing,
                                                       Bytes size) {
  MutexLock lock(backing->mu);
  const std::optional<Interval> offsets = backing->offsets.Take(size.count());
  lock.Unlock();
  if (!offsets) {
    return absl::UnavailableError(
        absl::StrCat(backing->file->info().path, ": no file can grow by another ", size));
  }
  auto region = std::make_shared<Region>(std::move(backing), *offsets);
  if (region->tier() == Tier::kMemory) {
    TG_ASSIGN_OR_RETURN(region->view_,
                        Mapping::Of(*region->file(), offsets->start, size, Mapping::Mode::kShared));
  }
  return region;
}

Region::~Region() {
  const MutexLock lock(backing_->mu);
  backing_->offsets.Put(offsets_);
}

absl::StatusOr<std::shared_ptr<Extent>> Extent::Create(std::shared_ptr<Region> region,
                                                       Interval pages, Quota::Charge charge,
                                                       std::shared_ptr<const void> reservation) {
  TG_RETURN_IF_ERROR(region->file()->Allocate(region->offset() + pages.start, Bytes(pages.size)));
  return ShareInThisProcess(std::make_unique<Extent>(std::move(region), pages, std::move(charge),
                                                     std::move(reservation)));
}

Extent::Extent(std::shared_ptr<Region> region, Interval pages, Quota::Charge charge,
               std::shared_ptr<const void> reservation)
    : reservation_(std::move(reservation)),
      region_(std::move(region)),
      pages_(pages),
      charge_(std::move(charge)) {}

Extent::~Extent() {
  if (!keeps_contents_) file().Deallocate(offset(), size());
}

}  // namespace tidegate::internal
