#include "tidegate/offload/mapped_home.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/shelves.h"

namespace tidegate {
namespace {

using internal::File;
using internal::Mapping;
using internal::Shelves;

absl::Status CheckSize(Bytes size) {
  if (size > Bytes() && size <= 64 * 1024_GiB) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a mapped home has from 1 byte to 64 TiB, not ", size));
}

}  // namespace

MappedHome::MappedHome() = default;
MappedHome::~MappedHome() = default;

void MappedHome::Trim() const {
  if (!tracked_) mapping_->Drop();
}

MappedHomes::MappedHomes(MappedHomesOptions options)
    : shelves_(std::make_shared<Shelves>(std::move(options))) {}

absl::StatusOr<std::shared_ptr<MappedHome>> MappedHomes::New(Bytes size,
                                                             const NewHomeOptions& options) {
  TG_RETURN_IF_ERROR(CheckSize(size));
  if (!options.contents.empty() && options.contents.size() != size.count()) {
    return absl::InvalidArgumentError(
        absl::StrCat("a home of ", size.count(), " bytes cannot hold ", options.contents.size()));
  }
  std::shared_ptr<MappedHome> home = absl::WrapUnique(new MappedHome());
  home->shelves_ = shelves_;
  home->tracked_ = options.tracked;
  TG_ASSIGN_OR_RETURN(home->place_,
                      shelves_->Take(RoundUp(size, Mapping::kPage),
                                     options.in_memory ? Shelves::Choice::kMemory
                                                       : Shelves::Choice::kFirstWithRoom));
  const internal::Place& place = *home->place_;
  TG_RETURN_IF_ERROR(place.file->Write(place.offset, options.contents));
  TG_ASSIGN_OR_RETURN(home->mapping_,
                      Mapping::Of(*place.file, place.offset, place.size,
                                  options.tracked ? Mapping::Writes::kStayPrivate
                                                  : Mapping::Writes::kReachTheFile));
  home->bytes_ = home->mapping_->pages().first(size.count());
  return home;
}

absl::StatusOr<std::shared_ptr<MappedHome>> MappedHomes::Of(const FileRange& range) {
  TG_RETURN_IF_ERROR(range.Check());
  TG_RETURN_IF_ERROR(CheckSize(range.length));
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Reopen(*range.file));
  const Bytes head = Bytes(range.offset) % Mapping::kPage;
  std::shared_ptr<MappedHome> home = absl::WrapUnique(new MappedHome());
  home->shelves_ = shelves_;
  home->source_ = range;
  home->from_file_ = true;
  TG_ASSIGN_OR_RETURN(home->mapping_, Mapping::Of(*file, range.offset - head.count(),
                                                  RoundUp(head + range.length, Mapping::kPage),
                                                  Mapping::Writes::kStayPrivate));
  home->bytes_ = home->mapping_->pages().subspan(head.count(), range.length.count());
  return home;
}

Bytes MappedHomes::in_memory() const { return shelves_->used(true); }
Bytes MappedHomes::spilled() const { return shelves_->used(false); }

}  // namespace tidegate
