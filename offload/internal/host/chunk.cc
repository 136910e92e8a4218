#include "tidegate/offload/internal/host/chunk.h"

#include <sys/mman.h>
#include <unistd.h>

#include <iterator>
#include <optional>
#include <string_view>

#include "tidegate/base/status.h"

namespace tidegate::internal {

Chunk::Chunk(std::unique_ptr<Mapping> mapping, std::shared_ptr<const PageMap> page_map)
    : mapping_(std::move(mapping)), page_map_(std::move(page_map)), free_(size().count()) {
  AddForkListener(*this);
}

Chunk::~Chunk() { RemoveForkListener(*this); }

std::shared_ptr<Chunk::Slot> Chunk::Take(Bytes size) {
  const MutexLock lock(fork_mutex);
  const std::optional<Interval> pages = free_.Take(size.count());
  return pages ? std::make_shared<Slot>(shared_from_this(), *pages) : nullptr;
}

std::shared_ptr<Chunk::Slot> Chunk::TakeOriginal(Interval pages) {
  const MutexLock lock(fork_mutex);
  if (remapped_ || !free_.TakeAt(pages)) return nullptr;
  return std::make_shared<Slot>(shared_from_this(), pages);
}

absl::Status Chunk::Map(Interval pages, const Region& region, Mapping::Mode mode) {
  const Interval wide = free_.WithFreeNeighbours(pages);
  remapped_ = true;
  return mapping_->Replace(wide.start, Bytes(wide.size), *region.file(),
                           region.offset() + wide.start, mode);
}

void Chunk::BeforeFork() {
  for (auto first = shared_.begin(); first != shared_.end();) {
    // One call takes a run of slots that show one region and have only free pages between them.
    const Region* const region = first->second.region;
    Interval run = {first->first, first->second.size};
    auto next = std::next(first);
    while (next != shared_.end() && next->second.region == region &&
           next->first == free_.WithFreeNeighbours(run).end()) {
      run.size = next->first + next->second.size - run.start;
      ++next;
    }
    first = Map(run, *region, Mapping::Mode::kPrivate).ok() ? shared_.erase(first, next) : next;
  }
}

void Chunk::InChild() {
  if (shared_.empty()) return;
  // The kernel refused a mapping in BeforeFork(), and a fault is better than sharing with the
  // parent.
  constexpr std::string_view kMessage =
      "tidegate: a forked child cannot use offloaded tensors, because the process ran out of "
      "mappings. Raise vm.max_map_count, or `ulimit -v` and `-d`.\n";
  [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  const std::span<std::byte> pages = mapping_->pages();
  if (mprotect(pages.data(), pages.size(), PROT_NONE) != 0) munmap(pages.data(), pages.size());
}

Chunk::Slot::~Slot() {
  const MutexLock lock(fork_mutex);
  chunk_->free_.Put(pages_);
}

absl::StatusOr<std::shared_ptr<Extent>> Chunk::Slot::NewExtent(HostStore& store, Tier tier,
                                                               Quota::Charge charge) {
  const auto index = static_cast<size_t>(tier);
  MutexLock lock(chunk_->regions_mu_);
  NewestRegion& newest = chunk_->newest_[index];
  std::shared_ptr<Region> region = newest.region.lock();
  if (region == nullptr || last_region_[index] == newest.number) {
    TG_ASSIGN_OR_RETURN(region, store.NewRegion(tier, chunk_->size()));
    newest = {region, newest.number + 1};
  }
  last_region_[index] = newest.number;
  lock.Unlock();
  return Extent::Create(std::move(region), pages_, std::move(charge), shared_from_this());
}

absl::Status Chunk::Slot::Show(const Extent& extent, Mapping::Mode mode) {
  TG_RETURN_IF_ERROR(chunk_->Map(pages_, extent.region(), mode));
  if (mode == Mapping::Mode::kShared) {
    chunk_->shared_[pages_.start] = {pages_.size, &extent.region()};
  } else {
    chunk_->shared_.erase(pages_.start);
  }
  return absl::OkStatus();
}

Mapping::Mode Chunk::Slot::mode() const {
  return chunk_->shared_.contains(pages_.start) ? Mapping::Mode::kShared : Mapping::Mode::kPrivate;
}

void Chunk::Slot::Drop() const {
  // A page fault also maps the pages around it, which may lie outside the slot.
  const Interval wide = chunk_->free_.WithFreeNeighbours(pages_);
  chunk_->mapping_->Drop(wide.start, Bytes(wide.size));
}

void Chunk::Slot::Clear() {
  Drop();
  chunk_->shared_.erase(pages_.start);
}

}  // namespace tidegate::internal
