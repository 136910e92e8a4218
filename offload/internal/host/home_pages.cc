#include "tidegate/offload/internal/host/home_pages.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

using Mode = Mapping::Mode;

namespace {

// The process's homes that started from a file, by the end of their pages.
using HomesByEnd = std::map<uintptr_t, const HomePages*>;

HomesByEnd& FileHomes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(fork_mutex) {
  static absl::NoDestructor<HomesByEnd> homes;
  return *homes;
}

uintptr_t EndOf(const Chunk::Slot& slot) {
  return reinterpret_cast<uintptr_t>(slot.pages().data()) + slot.pages().size();
}

}  // namespace

absl::StatusOr<std::shared_ptr<HomePages>> HomePages::New(std::shared_ptr<HomeMapper> mapper,
                                                          Bytes size,
                                                          std::span<const std::byte> contents,
                                                          bool in_memory, bool tracked) {
  TG_RETURN_IF_ERROR(mapper->store()->CheckProcess());
  const Bytes pages = RoundUp(size, Mapping::kPage);
  const Mode mode = tracked ? Mode::kPrivate : Mode::kShared;
  const TierChoice choice = in_memory ? TierChoice::kMemory : TierChoice::kMemoryIfRoom;
  HomeMapper::Space space = mapper->Reserve(pages, choice);
  TG_ASSIGN_OR_RETURN(const auto slot, mapper->NewSlot(pages, space.tier, mode));
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<Extent> extent,
                      slot->NewExtent(*mapper->store(), space.tier, std::move(space.charge)));
  TG_RETURN_IF_ERROR(extent->file().Write(extent->offset(), contents));

  std::shared_ptr<HomePages> home = ShareInThisProcess(
      std::make_unique<HomePages>(Private{}, std::move(mapper), slot, FileRange(),
                                  space.tier == Tier::kDisk ? TierChoice::kDisk : choice, tracked));
  const MutexLock lock(fork_mutex);
  TG_RETURN_IF_ERROR(slot->Show(*extent, mode));
  home->extent_ = extent;
  home->first_fork_ = NextFork();
  return home;
}

absl::StatusOr<std::shared_ptr<HomePages>> HomePages::Of(std::shared_ptr<HomeMapper> mapper,
                                                         const FileRange& source) {
  TG_RETURN_IF_ERROR(mapper->store()->CheckProcess());
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Reopen(*source.file));
  const Bytes start = RoundDown(Bytes(source.offset), Mapping::kPage);
  const Bytes end = RoundUp(Bytes(source.offset) + source.length, Mapping::kPage);
  TG_ASSIGN_OR_RETURN(auto slot, mapper->SlotInFile(*file, {start.count(), (end - start).count()}));
  return ShareInThisProcess(std::make_unique<HomePages>(
      Private{}, std::move(mapper), std::move(slot), source, TierChoice::kDisk, /*tracked=*/true));
}

HomePages::HomePages(Private, std::shared_ptr<HomeMapper> mapper, std::shared_ptr<Chunk::Slot> slot,
                     FileRange source, TierChoice tiers, bool tracked)
    : mapper_(std::move(mapper)),
      slot_(std::move(slot)),
      source_(std::move(source)),
      tiers_(tiers),
      tracked_(tracked) {
  if (source_.file == nullptr) return;
  const MutexLock lock(fork_mutex);
  FileHomes()[EndOf(*slot_)] = this;
}

HomePages::~HomePages() {
  MutexLock lock(fork_mutex);
  FileHomes().erase(EndOf(*slot_));
  slot_->Clear();
  lock.Unlock();
  if (extent_ != nullptr) mapper_->store()->Retire(std::move(extent_), first_fork_);
}

std::shared_ptr<Extent> HomePages::extent() const {
  const MutexLock lock(fork_mutex);
  return extent_;
}

absl::Status HomePages::CheckAt(const void* address) {
  const auto at = reinterpret_cast<uintptr_t>(address);
  MutexLock lock(fork_mutex);
  const auto found = FileHomes().upper_bound(at);
  if (found == FileHomes().end()) return absl::OkStatus();
  const HomePages& home = *found->second;
  if (found->first - at > home.slot_->pages().size() || home.extent_ != nullptr)
    return absl::OkStatus();
  const std::shared_ptr<const FileInfo> file = home.source_.file;
  lock.Unlock();
  return File::CheckVersion(*file);
}

absl::Status HomePages::CheckSource() const {
  const bool in_source = source_.file != nullptr && extent() == nullptr;
  return in_source ? File::CheckVersion(*source_.file) : absl::OkStatus();
}

absl::Status HomePages::Trim() {
  // A forked child has nowhere to save its writes, so it keeps its pages.
  if (tracked_ || !CheckProcess().ok()) return absl::OkStatus();
  const MutexLock lock(mu_);
  TG_ASSIGN_OR_RETURN(const TouchedPages writes, FindPrivateWrites());
  return Save(writes, Mode::kShared);
}

absl::Status HomePages::ExpectWrites() {
  // A home in memory has no disk to write to, and a stream may be copying from its extent.
  if (tiers_ != TierChoice::kDisk || !CheckProcess().ok()) return absl::OkStatus();
  const MutexLock lock(mu_);
  TG_ASSIGN_OR_RETURN(const TouchedPages writes, FindPrivateWrites());
  MutexLock state(fork_mutex);
  // This comes first, so that writes which are saved before an error are still reported.
  expects_writes_ = moved_unnoticed_ = tracked_;
  const bool must_move = extent_ == nullptr || SeenByChild();
  state.Unlock();
  return must_move ? Move(slot_->pages(), Mode::kShared) : Save(writes, Mode::kShared);
}

absl::StatusOr<TouchedPages> HomePages::Touched() {
  TG_RETURN_IF_ERROR(CheckProcess());
  const MutexLock lock(mu_);
  MutexLock state(fork_mutex);
  if (expects_writes_) return TouchedPages{.any = true, .written = {slot_->pages()}};
  state.Unlock();
  return FindPrivateWrites();
}

absl::Status HomePages::Commit(const TouchedPages& touched) {
  TG_RETURN_IF_ERROR(CheckProcess());
  if (!touched.any) return absl::OkStatus();
  const MutexLock lock(mu_);
  MutexLock state(fork_mutex);
  const bool expected = expects_writes_;
  state.Unlock();
  if (!expected) return Save(touched, Mode::kPrivate);
  // ExpectWrites() came after Touched(), so the next Touched() has to report it.
  if (touched.written.empty()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(const TouchedPages writes, FindPrivateWrites());
  TG_RETURN_IF_ERROR(Save(writes, Mode::kPrivate));
  state.Lock();
  expects_writes_ = moved_unnoticed_ = false;
  return absl::OkStatus();
}

bool HomePages::NeedsPreparing() const {
  const MutexLock lock(fork_mutex);
  return moved_unnoticed_ || SeenByChild();
}

absl::Status HomePages::PrepareForWrite() {
  TG_RETURN_IF_ERROR(CheckProcess());
  const MutexLock lock(mu_);
  MutexLock state(fork_mutex);
  moved_unnoticed_ = false;
  if (!SeenByChild()) return absl::OkStatus();
  state.Unlock();
  TG_ASSIGN_OR_RETURN(const TouchedPages writes, FindPrivateWrites());
  TG_ASSIGN_OR_RETURN(const std::unique_ptr<Mapping> original, MapOriginal());
  return Move(original->pages(), Mode::kPrivate, writes);
}

bool HomePages::SeenByChild() const {
  return extent_ != nullptr && AnyChildAlive(first_fork_, NextFork());
}

absl::StatusOr<TouchedPages> HomePages::FindPrivateWrites() const {
  // Truncating a file also discards the private copies of its pages.
  TG_RETURN_IF_ERROR(CheckSource());
  MutexLock state(fork_mutex);
  if (slot_->mode() == Mode::kShared) return TouchedPages{.any = true};
  state.Unlock();
  if (const PageMap* const map = slot_->page_map()) return map->Scan(slot_->pages());
  TG_ASSIGN_OR_RETURN(const std::unique_ptr<Mapping> original, MapOriginal());
  return ComparePages(slot_->pages(), original->pages());
}

absl::StatusOr<std::unique_ptr<Mapping>> HomePages::MapOriginal() const {
  const Bytes size(slot_->pages().size());
  if (const std::shared_ptr<Extent> current = extent())
    return Mapping::Of(current->file(), current->offset(), size, Mode::kPrivate);
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<File> file, File::Reopen(*source_.file));
  return Mapping::Of(*file, source_.offset - head(), size, Mode::kPrivate);
}

absl::Status HomePages::Save(const TouchedPages& writes, Mode mode) {
  const std::span<std::byte> pages = slot_->pages();
  MutexLock state(fork_mutex);
  if (!writes.written.empty()) {
    const Extent* const in_place = SeenByChild() ? nullptr : extent_.get();
    state.Unlock();
    if (in_place == nullptr) return Move(pages, mode);
    // A fork from here on is harmless: its child has the private pages that hide these writes.
    for (const std::span<std::byte> run : writes.written) {
      TG_RETURN_IF_ERROR(
          in_place->file().Write(in_place->offset() + (run.data() - pages.data()), run));
    }
    state.Lock();
  }
  if (mode != slot_->mode() && !SeenByChild()) return slot_->Show(*extent_, mode);
  slot_->Drop();
  return absl::OkStatus();
}

absl::Status HomePages::Move(std::span<const std::byte> contents, Mode mode,
                             const TouchedPages& kept) {
  HostStore& store = *mapper_->store();
  HomeMapper::Space space = mapper_->Reserve(Bytes(contents.size()), tiers_);
  TG_ASSIGN_OR_RETURN(std::shared_ptr<Extent> extent,
                      slot_->NewExtent(store, space.tier, std::move(space.charge)));
  const absl::Status written = extent->file().Write(extent->offset(), contents);
  // The contents may have come from the source, and the copy counts only if that has not changed.
  TG_RETURN_IF_ERROR(CheckSource());
  TG_RETURN_IF_ERROR(written);
  std::vector<std::vector<std::byte>> copies;
  copies.reserve(kept.written.size());
  for (const std::span<std::byte> run : kept.written) copies.emplace_back(run.begin(), run.end());

  MutexLock state(fork_mutex);
  TG_RETURN_IF_ERROR(slot_->Show(*extent, mode));
  for (size_t i = 0; i < copies.size(); ++i) std::ranges::copy(copies[i], kept.written[i].begin());
  std::shared_ptr<Extent> old = std::exchange(extent_, std::move(extent));
  const uint64_t first_fork = std::exchange(first_fork_, NextFork());
  state.Unlock();
  if (old != nullptr) store.Retire(std::move(old), first_fork);
  return absl::OkStatus();
}

}  // namespace tidegate::internal
