#include "tidegate/offload/mapped_home.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_pages.h"

namespace tidegate {
namespace {

using internal::HomeMapper;
using internal::HomePages;
using internal::HostStore;

absl::Status CheckSize(Bytes size) {
  if (size > Bytes() && size <= 64 * 1024_GiB) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a mapped home has from 1 byte to 64 TiB, not ", size));
}

std::shared_ptr<HomeMapper> NewMapper(MappedHomesOptions options,
                                      std::shared_ptr<HostStore> outer) {
  std::shared_ptr<HostStore> store = HostStore::Create(
      {options.memory_limit, std::move(options.spill_dir), options.warn, std::move(outer)});
  return internal::ShareInThisProcess(
      std::make_unique<HomeMapper>(std::move(store), options.compare, options.warn));
}

}  // namespace

MappedHome::MappedHome(std::shared_ptr<HomePages> pages, Bytes size)
    : pages_(std::move(pages)), bytes_(pages_->data(), size.count()) {}

absl::Status MappedHome::CheckAt(const void* address) { return HomePages::CheckAt(address); }

// An error loses nothing, and the next call tries again.
void MappedHome::Trim() const { pages_->Trim().IgnoreError(); }

absl::Status MappedHome::ExpectWrites() const { return pages_->ExpectWrites(); }

MappedHomes::MappedHomes(MappedHomesOptions options)
    : mapper_(NewMapper(std::move(options), nullptr)) {}

MappedHomes::MappedHomes(MappedHomesOptions options, const MappedHomes& outer)
    : mapper_(NewMapper(std::move(options), outer.mapper_->store())) {}

absl::StatusOr<std::shared_ptr<MappedHome>> MappedHomes::New(Bytes size,
                                                             const NewHomeOptions& options) {
  TG_RETURN_IF_ERROR(CheckSize(size));
  if (!options.contents.empty() && options.contents.size() != size.count()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a home of ", size.count(), " bytes cannot hold ", options.contents.size()));
  }
  TG_ASSIGN_OR_RETURN(auto pages, HomePages::New(mapper_, size, options.contents, options.in_memory,
                                                 options.tracked));
  return absl::WrapUnique(new MappedHome(std::move(pages), size));
}

absl::StatusOr<std::shared_ptr<MappedHome>> MappedHomes::Of(const FileRange& range) {
  TG_RETURN_IF_ERROR(range.Check());
  TG_RETURN_IF_ERROR(CheckSize(range.length));
  TG_ASSIGN_OR_RETURN(auto pages, HomePages::Of(mapper_, range));
  return absl::WrapUnique(new MappedHome(std::move(pages), range.length));
}

Bytes MappedHomes::in_memory() const { return mapper_->used(internal::Tier::kMemory); }
Bytes MappedHomes::spilled() const { return mapper_->used(internal::Tier::kDisk); }

}  // namespace tidegate
