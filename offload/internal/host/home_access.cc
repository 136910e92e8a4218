#include "tidegate/offload/internal/host/home_access.h"

#include "tidegate/offload/internal/host/home_pages.h"

namespace tidegate::internal {

bool HomeAccess::Tracked(const MappedHome& home) { return home.pages_->tracked(); }

bool HomeAccess::FromFile(const MappedHome& home) { return home.pages_->source().file != nullptr; }

absl::StatusOr<TouchedPages> HomeAccess::Touched(const MappedHome& home) {
  return home.pages_->Touched();
}

absl::Status HomeAccess::Commit(MappedHome& home, const TouchedPages& touched) {
  return home.pages_->Commit(touched);
}

bool HomeAccess::NeedsPreparing(const MappedHome& home) { return home.pages_->NeedsPreparing(); }

absl::Status HomeAccess::PrepareForWrite(MappedHome& home) {
  return home.pages_->PrepareForWrite();
}

const std::shared_ptr<HostStore>& HomeAccess::StoreOf(const MappedHomes& homes) {
  return homes.mapper_->store();
}

}  // namespace tidegate::internal
