#include "tidegate/offload/internal/tiers.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"

namespace tidegate::internal {
namespace {

// With less than this on its way, a fast disk falls to 70% of its speed.
constexpr Bytes kFullStaging = 24_MiB;

}  // namespace

Tiers::Tiers(const std::shared_ptr<SyncManager>& sync, PinnedArena arena,
             const OffloadOptions& options, bool host_accessible)
    : spill_dir_(options.spill_dir),
      pinned_{.arena = std::move(arena)},
      pageable_{{options.pageable_limit},
                PinnedArena(sync, Budget(options.pageable_limit), {.pin = false})},
      spill_{options.spill_limit} {
  const Bytes limit = std::min(
      pinned_.arena.budget().limit(),
      options.pinned_limit.value_or(host_accessible ? kFullStaging : HostMemoryLimit() / 2));
  const bool only_staging = host_accessible && !options.pinned_limit;
  staging_ = std::min(kFullStaging, only_staging ? limit : limit / 2);
  pinned_.tier.limit = limit - staging_;
}

Tiers::~Tiers() {
  for (Memory* memory : {&pinned_, &pageable_}) {
    for (const Allocation& home : memory->homes) memory->arena.Free(home, {}).IgnoreError();
  }
}

std::byte* Tiers::Take(Memory& memory, Bytes size) {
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

std::optional<Home> Tiers::NewHomeInMemory(Bytes size) {
  if (std::byte* memory = Take(pinned_, size)) {
    // If the system has refused to pin, a copy on a stream would block the caller.
    const bool pinned = pinned_.arena.pinned() == pinned_.arena.stats().reserved;
    return Home{.memory = memory, .pinned = pinned, .writable = true};
  }
  if (std::byte* memory = Take(pageable_, size)) return Home{.memory = memory, .writable = true};
  return std::nullopt;
}

absl::StatusOr<Home> Tiers::NewHome(Bytes size) {
  if (std::optional<Home> home = NewHomeInMemory(size)) return *std::move(home);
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

void Tiers::AddTo(OffloadStats& stats) const {
  stats.pinned += pinned_.tier.used;
  stats.pageable += pageable_.tier.used;
  stats.spilled += spill_.used;
}

}  // namespace tidegate::internal
