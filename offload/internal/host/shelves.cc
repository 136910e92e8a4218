#include "tidegate/offload/internal/host/shelves.h"

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {

Shelves::Shelves(MappedHomesOptions options)
    : options_(std::move(options)), page_map_(options_.compare ? nullptr : PageMap::Open()) {
  if (page_map_ != nullptr || options_.compare || !options_.warn) return;
  options_.warn(
      "/proc/self/pagemap cannot be read, so each pass reads all weights once more to find out "
      "whether they were changed");
}

absl::StatusOr<uint64_t> Shelves::Shelf::TakeRoom(Bytes pages) {
  const auto found = vacant.find(pages);
  if (found == vacant.end()) return file->Grow(pages);
  TG_RETURN_IF_ERROR(file->Retake(found->second, pages));
  return vacant.extract(found).mapped();
}

absl::StatusOr<std::shared_ptr<const Place>> Shelves::Take(Bytes pages, Choice choice) {
  TG_RETURN_IF_ERROR(process_.Check());
  const std::scoped_lock lock(mu_);
  const bool in_memory = choice == Choice::kFirstWithRoom
                             ? used(true) + pages <= options_.memory_limit
                             : choice == Choice::kMemory;
  Shelf& shelf = in_memory ? memory_ : disk_;
  if (shelf.file == nullptr) {
    TG_ASSIGN_OR_RETURN(shelf.file, in_memory
                                        ? File::CreateInMemory()
                                        : File::CreateSpill(options_.spill_dir, options_.warn));
  }
  TG_ASSIGN_OR_RETURN(const uint64_t offset, shelf.TakeRoom(pages));
  shelf.used += pages.count();
  const auto give_back = [self = shared_from_this(), &shelf](const Place* last) {
    const std::unique_ptr<const Place> place(last);
    shelf.used -= place->size.count();
    // The child of a fork shares the file with its parent.
    if (!self->process_.valid()) return;
    place->file->Punch(place->offset, place->size);
    const std::scoped_lock lock(self->mu_);
    shelf.vacant.emplace(place->size, place->offset);
  };
  return std::shared_ptr<const Place>(
      std::make_unique<Place>(Place{shelf.file, offset, pages, in_memory}).release(), give_back);
}

uint64_t HomeAccess::Head(const MappedHome& home) {
  return home.bytes_.data() - home.mapping_->pages().data();
}

absl::StatusOr<TouchedPages> HomeAccess::Touched(const MappedHome& home) {
  const std::span<std::byte> pages = home.mapping_->pages();
  if (const PageMap* const map = home.shelves_->page_map()) return map->Scan(pages);
  std::shared_ptr<File> file = home.place_ != nullptr ? home.place_->file : nullptr;
  if (file == nullptr) {
    TG_ASSIGN_OR_RETURN(file, File::Reopen(*home.source_.file));
  }
  const uint64_t offset =
      home.place_ != nullptr ? home.place_->offset : home.source_.offset - Head(home);
  TG_ASSIGN_OR_RETURN(const auto original, Mapping::Of(*file, offset, Bytes(pages.size()),
                                                       Mapping::Writes::kStayPrivate));
  return ComparePages(pages, original->pages());
}

absl::Status HomeAccess::Commit(MappedHome& home, const TouchedPages& touched) {
  const std::span<std::byte> pages = home.mapping_->pages();
  if (home.place_ == nullptr && !touched.written.empty()) {
    const Bytes size(pages.size());
    TG_ASSIGN_OR_RETURN(auto place, home.shelves_->Take(size, Shelves::Choice::kDisk));
    TG_RETURN_IF_ERROR(place->file->Write(place->offset, pages));
    TG_ASSIGN_OR_RETURN(
        auto moved, Mapping::Of(*place->file, place->offset, size, Mapping::Writes::kStayPrivate));
    TG_RETURN_IF_ERROR(home.mapping_->Become(std::move(moved)));
    home.place_ = std::move(place);
    return absl::OkStatus();
  }
  for (const std::span<std::byte> run : touched.written) {
    TG_RETURN_IF_ERROR(
        home.place_->file->Write(home.place_->offset + (run.data() - pages.data()), run));
  }
  if (touched.any) home.mapping_->Drop();
  return absl::OkStatus();
}

}  // namespace tidegate::internal
