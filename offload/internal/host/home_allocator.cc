#include "tidegate/offload/internal/host/home_allocator.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/offload/internal/host/home_access.h"

namespace tidegate::internal {
namespace {

// With less than this on its way, a fast disk falls to 70% of its speed.
constexpr Bytes kFullStaging = 24_MiB;

}  // namespace

absl::StatusOr<std::shared_ptr<HomeAllocator>> HomeAllocator::Create(
    Runtime& runtime, const OffloadOptions& options) {
  // With a pool of its own, an offloader also gives its pinned memory back when it is destroyed.
  PinnedArena arena = options.budget ? PinnedArena(runtime.shared_sync(), runtime.arena().budget())
                                     : runtime.arena();
  return std::make_shared<HomeAllocator>(runtime.shared_sync(), std::move(arena), options,
                                         runtime.device_info().host_accessible);
}

HomeAllocator::HomeAllocator(const std::shared_ptr<SyncManager>& sync, PinnedArena arena,
                             const OffloadOptions& options, bool host_accessible)
    : spill_dir_(options.spill_dir),
      sync_(sync),
      host_accessible_(host_accessible),
      pinned_{.arena = std::move(arena)},
      pageable_{{options.pageable_limit},
                PinnedArena(sync, Budget(options.pageable_limit), {.pin = false})},
      spill_{options.spill_limit} {
  const Bytes limit = std::min(
      pinned_.arena.budget().limit(),
      options.pinned_limit.value_or(host_accessible ? kFullStaging : HostMemoryLimit() / 2));
  const bool only_staging = host_accessible && !options.pinned_limit;
  const Bytes staging = std::min(kFullStaging, only_staging ? limit : limit / 2);
  staging_.emplace(pinned_.arena, staging);
  pinned_.tier.limit = limit - staging;
}

HomeAllocator::~HomeAllocator() {
  for (Memory* memory : {&pinned_, &pageable_}) {
    for (const Allocation& home : memory->homes) memory->arena.Free(home, {}).IgnoreError();
  }
}

std::byte* HomeAllocator::Take(Memory& memory, Bytes size) {
  // A chunk of its own, so that the tier holds no more than it counts.
  const Bytes chunk = RoundUp(size, File::kDirectAlignment);
  if (!memory.tier.HasRoom(chunk) ||
      chunk > memory.arena.budget().limit() - memory.arena.budget().used())
    return nullptr;
  if (!memory.arena.Reserve(chunk).ok()) return nullptr;
  const absl::StatusOr<Allocation> home =
      memory.arena.Allocate(chunk, PinnedArena::kAlignment,
                            {.label = "homes of storages", .timeout = absl::ZeroDuration()});
  if (!home.ok()) return nullptr;
  memory.tier.used += chunk;
  return memory.homes.emplace_back(*home).data();
}

std::optional<Home> HomeAllocator::NewHomeInMemory(Bytes size) {
  const MutexLock lock(mu_);
  return TakeMemory(size);
}

std::optional<Home> HomeAllocator::TakeMemory(Bytes size) {
  if (std::byte* memory = Take(pinned_, size)) {
    // If the system has refused to pin, a copy on a stream would block the caller.
    const bool pinned = pinned_.arena.pinned() == pinned_.arena.stats().reserved;
    return Home{.memory = memory, .pinned = pinned, .writable = true};
  }
  if (std::byte* memory = Take(pageable_, size)) return Home{.memory = memory, .writable = true};
  return std::nullopt;
}

absl::StatusOr<Home> HomeAllocator::NewHome(Bytes size) {
  const MutexLock lock(mu_);
  if (std::optional<Home> home = TakeMemory(size)) return *std::move(home);
  const Bytes pages = RoundUp(size, File::kDirectAlignment);
  if (!spill_.HasRoom(pages)) {
    return absl::ResourceExhaustedError(
        absl::StrCat("no tier has room for ", size, ": pinned memory holds ", pinned_.tier.used,
                     " of ", pinned_.tier.limit, ", pageable memory ", pageable_.tier.used, " of ",
                     pageable_.tier.limit, " and the spill file ", spill_.used, " of ",
                     spill_.limit, ". Raise one of those limits, or the budget."));
  }
  if (spill_file_ == nullptr) {
    TG_ASSIGN_OR_RETURN(spill_file_,
                        File::CreateSpill(spill_dir_, pinned_.arena.sync().options().warn));
  }
  TG_ASSIGN_OR_RETURN(const uint64_t offset, spill_file_->Grow(pages));
  spill_.used += pages;
  return Home{.spill = spill_file_, .offset = offset, .writable = true};
}

absl::StatusOr<Home> HomeAllocator::HomeOf(const std::shared_ptr<MappedHome>& mapped) {
  const Place* const place = HomeAccess::PlaceOf(*mapped);
  if (place == nullptr) {
    const FileRange& source = HomeAccess::SourceOf(*mapped);
    return Home{.checkpoint = source.file, .offset = source.offset};
  }
  if (!place->in_memory) {
    return Home{.spill = place->file,
                .offset = place->offset + HomeAccess::Head(*mapped),
                .writable = !HomeAccess::FromFile(*mapped),
                .callers = true};
  }
  // Transfers use a view of their own: through the user's they would look like the user's writes.
  TG_ASSIGN_OR_RETURN(
      const std::shared_ptr<Mapping> view,
      Mapping::Of(*place->file, place->offset, place->size, Mapping::Writes::kReachTheFile));
  std::byte* const memory = view->pages().data();
  bool pinned = !host_accessible_;
  if (const absl::Status status =
          pinned ? sync_->backend().Pin(memory, place->size) : absl::OkStatus();
      !status.ok()) {
    pinned = false;
    if (!warned_of_pinning_.exchange(true)) {
      sync_->options().warn(absl::StrCat(
          "going on with pageable homes, which can make copies slower: ", status.message()));
    }
  }
  const auto unpin = [sync = sync_, view, mapped, pinned](const void* /*memory*/) {
    if (pinned)
      sync->backend().Unpin(view->pages().data(), Bytes(view->pages().size())).IgnoreError();
  };
  return Home{.memory = memory,
              .pinned = pinned,
              .writable = true,
              .callers = true,
              .owner = std::shared_ptr<const void>(memory, unpin)};
}

void HomeAllocator::AddTo(OffloadStats& stats) const {
  const MutexLock lock(mu_);
  stats.pinned += pinned_.tier.used + staging_->allocated();
  stats.pageable += pageable_.tier.used;
  stats.spilled += spill_.used;
}

}  // namespace tidegate::internal
