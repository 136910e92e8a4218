#include "tidegate/offload/internal/host/home_allocator.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/offload/internal/host/home_access.h"
#include "tidegate/offload/internal/host/home_pages.h"
#include "tidegate/offload/internal/host/host_store.h"
#include "tidegate/offload/internal/host/pin_table.h"
#include "tidegate/offload/internal/host/slab_pool.h"

namespace tidegate::internal {
namespace {

// With fewer bytes than this in flight, a fast disk falls to 70% of its speed.
constexpr Bytes kFullStaging = 24_MiB;

// Where the device is the host, staging adds to the very memory that the budget is meant to bound.
Bytes StagingOnHost(const OffloadOptions& options) {
  return std::clamp(RoundDown(options.budget.value_or(Bytes::Unlimited()) / 12, 2_MiB), 4_MiB,
                    kFullStaging);
}

// Even an empty storage's home gets a page, so that it has an address.
Bytes PagesFor(Bytes size) { return RoundUp(std::max(size, 1_B), File::kDirectAlignment); }

// The store that was given, or the one that the runtime's offloaders share, or a new one.
absl::StatusOr<std::shared_ptr<HostStore>> ChooseStore(Runtime& runtime,
                                                       const OffloadOptions& options,
                                                       Bytes pinned_limit) {
  if (options.homes) return HomeAccess::StoreOf(*options.homes);
  const WarningSink& warn = runtime.sync().options().warn;
  if (options.pinned_limit || options.pageable_limit > 0_B) {
    const Bytes limit = pinned_limit + std::min(options.pageable_limit, Bytes::Unlimited());
    return HostStore::Create({limit, options.spill_dir, warn});
  }
  const Bytes limit = HostMemoryLimit() / 2;
  TG_ASSIGN_OR_RETURN(std::shared_ptr<HostStore> shared, runtime.Shared<HostStore>([&] {
    return HostStore::Create({limit, "", warn});
  }));
  if (options.spill_dir.empty()) return shared;
  return HostStore::Create({limit, options.spill_dir, warn, std::move(shared)});
}

}  // namespace

// A home that only transfers still use. Its callback frees it, unless a caller that needs the room
// gets there first.
class HomeAllocator::Retired {
 public:
  Retired(std::shared_ptr<const void> owner, Fence uses)
      : owner_(std::move(owner)), uses_(std::move(uses)) {}

  const Fence& uses() const { return uses_; }
  // REQUIRES: uses() is complete.
  void Free() {
    std::call_once(freed_, [this] { owner_ = nullptr; });
  }

 private:
  std::shared_ptr<const void> owner_;
  const Fence uses_;
  std::once_flag freed_;
};

absl::StatusOr<std::shared_ptr<HomeAllocator>> HomeAllocator::Create(
    Runtime& runtime, const OffloadOptions& options) {
  const bool on_host = runtime.device_info().host_accessible;
  const Bytes limit = std::min(
      runtime.arena().budget().limit(),
      options.pinned_limit.value_or(on_host ? StagingOnHost(options) : HostMemoryLimit() / 2));
  const bool only_staging = on_host && !options.pinned_limit;
  const Bytes staging = std::min(kFullStaging, only_staging ? limit : limit / 2);
  TG_ASSIGN_OR_RETURN(std::shared_ptr<HostStore> store, ChooseStore(runtime, options, limit));
  TG_RETURN_IF_ERROR(store->CheckProcess());
  // With a pool of its own, an offloader also gives its pinned memory back when it is destroyed.
  const PinnedArena arena = options.budget
                                ? PinnedArena(runtime.shared_sync(), runtime.arena().budget())
                                : runtime.arena();
  return std::make_shared<HomeAllocator>(runtime, options, std::move(store), arena,
                                         PinnedLimits{staging, limit - staging});
}

HomeAllocator::HomeAllocator(Runtime& runtime, const OffloadOptions& options,
                             std::shared_ptr<HostStore> store, const PinnedArena& arena,
                             PinnedLimits limits)
    : sync_(runtime.shared_sync()),
      store_(std::move(store)),
      staging_(arena, limits.staging, store_->memory()),
      pinned_(std::make_shared<SlabPool>(arena,
                                         std::make_shared<Quota>(limits.homes, store_->memory()))),
      pageable_(std::make_shared<SlabPool>(
          PinnedArena(runtime.shared_sync(), Budget(options.pageable_limit), {.pin = false}),
          std::make_shared<Quota>(options.pageable_limit, store_->memory()))),
      spilled_(std::make_shared<Quota>(options.spill_limit)),
      pins_(runtime.device_info().host_accessible
                ? nullptr
                : std::make_shared<PinTable>(runtime.shared_sync())) {}

std::optional<Home> HomeAllocator::NewHomeInMemory(Bytes size) {
  for (SlabPool* pool : {pinned_.get(), pageable_.get()}) {
    if (std::optional<SlabPool::Block> block = pool->Allocate(PagesFor(size))) {
      return Home{.memory = block->memory,
                  .pinned = block->pinned,
                  .writable = true,
                  .owner = std::move(block->owner)};
    }
  }
  return std::nullopt;
}

absl::StatusOr<Home> HomeAllocator::NewHome(Bytes size) {
  absl::StatusOr<Home> home = TryNewHome(size);
  if (!absl::IsResourceExhausted(home.status())) return home;

  MutexLock lock(mu_);
  const std::deque<std::weak_ptr<Retired>> retired = retired_;
  lock.Unlock();
  for (const std::weak_ptr<Retired>& weak : retired) {
    const std::shared_ptr<Retired> old = weak.lock();
    if (old == nullptr) continue;
    TG_RETURN_IF_ERROR(Await(old->uses()));
    old->Free();
  }
  return TryNewHome(size);
}

void HomeAllocator::Retire(std::shared_ptr<const void> owner, const Fence& uses) {
  if (owner == nullptr) return;
  const auto old = std::make_shared<Retired>(std::move(owner), uses);
  {
    const MutexLock lock(mu_);
    while (!retired_.empty() && retired_.front().expired()) retired_.pop_front();
    retired_.push_back(old);
  }
  // If the service refuses the callback it leaks the home, which is safer than freeing it early.
  sync_->ReleaseWhenComplete(uses, [old] { old->Free(); }).IgnoreError();
}

absl::Status HomeAllocator::Await(const Fence& transfers) const {
  if (!CallbackScope::active()) return sync_->HostWait(transfers);
  TG_ASSIGN_OR_RETURN(const bool ended, sync_->Query(transfers));
  return ended ? absl::OkStatus() : absl::CancelledError("its home is in use by a transfer");
}

bool IsHomeNotReady(const absl::Status& status) { return absl::IsCancelled(status); }

absl::StatusOr<Home> HomeAllocator::WritableHomeOf(const std::shared_ptr<MappedHome>& mapped,
                                                   const Fence& writes) {
  TG_RETURN_IF_ERROR(Await(writes));
  TG_RETURN_IF_ERROR(HomeAccess::PrepareForWrite(*mapped));
  return HomeOf(mapped);
}

absl::StatusOr<Home> HomeAllocator::TryNewHome(Bytes size) {
  if (std::optional<Home> home = NewHomeInMemory(size)) return *std::move(home);
  const Bytes pages = PagesFor(size);
  std::optional<Quota::Charge> charge = spilled_->TryCharge(pages);
  if (!charge) {
    const Quota& memory = *store_->memory();
    return absl::ResourceExhaustedError(absl::StrCat(
        "no tier has room for ", size, ": pinned memory holds ", pinned_->used(), " of ",
        pinned_->limit(), ", pageable memory ", pageable_->used(), " of ", pageable_->limit(),
        " and the spill file ", spilled_->used(), " of ", spilled_->limit(),
        ". With staging and all that shares it, host memory holds ", memory.used(), " of ",
        memory.limit(), ". Raise one of those limits, or the budget."));
  }
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<Region> region, store_->NewRegion(Tier::kDisk, pages));
  TG_ASSIGN_OR_RETURN(std::shared_ptr<Extent> extent,
                      Extent::Create(region, {0, pages.count()}, *std::move(charge)));
  return Home{.spill = region->file(),
              .offset = region->offset(),
              .writable = true,
              .owner = std::move(extent)};
}

absl::StatusOr<Home> HomeAllocator::HomeOf(const std::shared_ptr<MappedHome>& mapped) {
  const HomePages& pages = HomeAccess::PagesOf(*mapped);
  TG_RETURN_IF_ERROR(pages.CheckProcess());
  const std::shared_ptr<const Extent> extent = pages.extent();
  if (extent == nullptr)
    return Home{.checkpoint = pages.source().file, .offset = pages.source().offset};
  if (extent->region().tier() == Tier::kDisk) {
    return Home{.spill = extent->region().file(),
                .offset = extent->offset() + pages.head(),
                .writable = !HomeAccess::FromFile(*mapped),
                .callers = true,
                .owner = extent};
  }
  const std::shared_ptr<const void> pin = pins_ == nullptr ? nullptr : pins_->Pin(extent);
  return Home{.memory = extent->view(),
              .pinned = pin != nullptr,
              .writable = true,
              .callers = true,
              .owner = pin != nullptr ? pin : extent};
}

void HomeAllocator::AddTo(OffloadStats& stats) const {
  stats.pinned += pinned_->used() + staging_.allocated();
  stats.pageable += pageable_->used();
  stats.spilled += spilled_->used();
}

}  // namespace tidegate::internal
