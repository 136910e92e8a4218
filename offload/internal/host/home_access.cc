#include "tidegate/offload/internal/host/home_access.h"

#include <utility>

#include "tidegate/offload/internal/host/home_pages.h"

namespace tidegate::internal {

std::shared_ptr<MappedHome> HomeAccess::Claim(const std::shared_ptr<MappedHome>& home) {
  if (home->pages_->claimed().exchange(true)) return nullptr;
  return {home.get(), [kept = home](MappedHome* /*same*/) mutable {
            std::exchange(kept, nullptr)->pages_->claimed() = false;
          }};
}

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
