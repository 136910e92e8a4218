#include "tidegate/offload/internal/scheduler/residency.h"

#include <algorithm>
#include <cmath>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

// With no message it allocates nothing, which matters: most runs of prefetching end with it.
absl::Status WouldWait() { return absl::ResourceExhaustedError(""); }

// Within the streaming area, a fetch evicts only what is needed less urgently than its own storage.
EvictionQueue::Rank HighestVictimOf(Priority priority) {
  if (priority == Priority::kExpected) return EvictionQueue::Rank::kIdle;
  return priority == Priority::kHinted ? EvictionQueue::Rank::kPrefetched
                                       : EvictionQueue::Rank::kHinted;
}

double HeatOf(const StorageRecord& storage, uint64_t pass) {
  constexpr double kHalfLifeInPasses = 32;
  return storage.heat *
         std::exp2(-static_cast<double>(pass - storage.heat_pass) / kHalfLifeInPasses);
}

}  // namespace

Bytes SharedResidency::Evict(const Eviction& eviction, absl::Status& first_error) {
  Bytes freed;
  Bytes deferred;
  absl::InlinedVector<std::pair<StorageRecord*, Rank>, 4> passed_over;
  while (freed + deferred < eviction.wanted) {
    auto* const victim = static_cast<StorageRecord*>(queue.Next(eviction.highest, eviction.owner));
    if (victim == nullptr) break;
    const Bytes size = victim->device.block.size();
    const Rank rank = victim->rank();
    victim->residency->transfers().Reap(*victim);
    if (TransferEngine::IsHomeless(*victim)) {
      homeless.push_back(victim->weak_from_this());
      if (!eviction.skip_homeless) deferred += size;
    } else if (const absl::Status status = victim->residency->Evict(*victim); !status.ok()) {
      first_error.Update(status);
    } else {
      freed += size;
      continue;
    }
    EvictionQueue::Remove(*victim);
    passed_over.emplace_back(victim, rank);
  }
  for (; !passed_over.empty(); passed_over.pop_back()) {
    const auto& [victim, rank] = passed_over.back();
    victim->residency->QueueFirst(*victim, rank);
  }
  return freed;
}

Residency::Residency(SharedResidency& shared, const StorageTable& table, TransferEngine& transfers,
                     Pool pool, bool cache_files)
    : shared_(shared),
      owner_(shared.queue),
      table_(table),
      transfers_(transfers),
      pool_(std::move(pool)),
      cache_files_(cache_files) {}

bool Residency::Apply(const Plan& plan, std::span<StorageRecord* const> storages, Bytes budget) {
  const bool was_dormant = std::exchange(dormant_, false);
  streams_ = plan.moved_per_pass > Bytes();
  area_ = Excess(budget, plan.resident_bytes);
  demand_area_ = plan.demand_area;
  in_area_ = {};
  bool changed = false;
  for (size_t index = 0; index < storages.size(); ++index) {
    StorageRecord& storage = *storages[index];
    const bool resident = plan.resident[index];
    const bool demoted = storage.resident && !resident;
    changed = changed || storage.resident != resident;
    storage.resident = resident;
    in_area_ += AreaTakenBy(storage);
    Requeue(storage);
    if (demoted && storage.queued()) QueueFirst(storage, storage.rank());
  }
  if (changed || was_dormant) {
    needs_layout_ = budget >= plan.smallest_budget;
    fragmentation_.Start(plan.resident_bytes);
  }
  return changed;
}

Bytes Residency::EvictForCompaction() {
  absl::Status ignored;
  shared_.Evict({Bytes::Unlimited(), Rank::kResident, &owner_}, ignored);
  fragmentation_.Stop();
  needs_layout_ = true;
  Bytes missing;
  for (const StorageRecord* storage : table_.Storages()) {
    if (storage->resident && !storage->device.exists()) missing += storage->footprint;
  }
  return missing;
}

// Side by side, the residents leave the streaming area in one piece. All of this is only for speed.
void Residency::LayOut() {
  needs_layout_ = false;
  bool side_by_side = transfers_.pool_bytes() == Bytes();
  absl::Status ignored;
  const std::vector<StorageRecord*> storages = table_.Storages();
  // Held storages are allocated apart from the rest: a device that cannot map frees only whole
  // segments, and a held storage would keep its segment alive.
  for (const bool held : {true, false}) {
    std::vector<StorageRecord*> missing;
    Bytes size = streams_ && !held ? Excess(area_, in_area_) : Bytes();
    for (StorageRecord* storage : storages) {
      if (!storage->resident || (storage->holds > 0) != held || storage->device.exists() ||
          storage->size == Bytes())
        continue;
      missing.push_back(storage);
      size += storage->footprint;
    }
    shared_.Evict({Excess(pool_.stats().live + size, pool_.budget().limit())}, ignored);
    side_by_side = transfers_.Consolidate(size, /*opportunistic=*/true) && side_by_side;
    for (StorageRecord* storage : missing) {
      const auto block = transfers_.Allocate(storage->footprint, storage->name, true);
      if (!block.ok()) return;
      Attach(*storage, *block);
    }
  }
  if (side_by_side) fragmentation_.Stop();
}

void Residency::EndPass(std::optional<Bytes> mapped) {
  reloaded_in_last_pass_ = reloaded_ - std::exchange(reloaded_before_pass_, reloaded_);
  // Where nothing streams, whatever is mapped again is not this model's.
  fragmentation_.EndPass(streams_ ? mapped : std::nullopt);
}

void Residency::NewEpoch() {
  ++epoch_;
  reloaded_ = reloaded_before_pass_ = reloaded_in_last_pass_ = {};
}

void Residency::Sleep() {
  dormant_ = true;
  held_while_dormant_ = {};
  for (StorageRecord* storage : table_.Storages()) {
    if (storage->holds > 0) held_while_dormant_ += storage->device.block.size();
    Requeue(*storage);
    if (storage->queued()) QueueFirst(*storage, Rank::kIdle);
  }
}

absl::Status Residency::Fetch(StorageRecord& storage, Priority priority, bool to_write) {
  const auto needs_load = [&] { return storage.state == StorageState::kAtHome; };
  if (priority != Priority::kLeased) {
    if (priority == Priority::kExpected && storage.prefetch_ban > 0 && needs_load())
      return WouldWait();
    // What an open lease is still writing cannot be fetched through an alias.
    if (std::ranges::any_of(storage.aliases, &StorageRecord::has_writer)) return WouldWait();
  }
  if (!storage.device.exists()) TG_RETURN_IF_ERROR(GiveMemory(storage, priority));
  if (!storage.aliases.empty()) {
    if (BlockedOnHome(storage, to_write)) return WouldWait();
    for (StorageRecord* alias : storage.aliases) TG_RETURN_IF_ERROR(transfers_.Store(*alias));
  }
  if (!needs_load()) return absl::OkStatus();
  TG_RETURN_IF_ERROR(transfers_.Load(storage));
  if (!streams_ && storage.dropped_in_epoch == epoch_) reloaded_ += storage.size;
  storage.newcomer = true;
  storage.awaiting_use = priority != Priority::kLeased;
  if (priority == Priority::kLeased) ++misses_;
  return absl::OkStatus();
}

// Aliases see each other's changes through their common home.
bool Residency::BlockedOnHome(StorageRecord& storage, bool to_write) {
  bool writes_home = to_write && storage.is_part();
  for (StorageRecord* alias : storage.aliases) {
    transfers_.Reap(*alias);
    writes_home = writes_home || alias->state == StorageState::kDirty;
  }
  return writes_home && TransferEngine::NeedsHome(storage);
}

absl::Status Residency::GiveMemory(StorageRecord& storage, Priority priority) {
  absl::Status first_error;
  if (!storage.resident) {
    const Rank highest = HighestVictimOf(priority);
    const bool by_order = priority == Priority::kExpected && storage.hints == 0;
    const Bytes room = storage.footprint + (by_order ? demand_area_ : Bytes());
    if (shared_.queue.Next(highest, &owner_) != nullptr)
      shared_.Evict({Excess(in_area_ + room, area_), highest, &owner_}, first_error);
    if (priority != Priority::kLeased && in_area_ + room > area_) return WouldWait();
  }
  // The limit keeps one request from emptying the device when the trouble is not a lack of room.
  for (int rounds_left = 2;; --rounds_left) {
    const auto block = transfers_.Allocate(storage.footprint, storage.name, /*opportunistic=*/true);
    if (block.ok()) {
      Attach(storage, *block);
      return absl::OkStatus();
    }
    awaits_pool_ = true;
    if (!absl::IsResourceExhausted(block.status()) || rounds_left == 0 ||
        pool_.stats().pending >= storage.footprint ||
        shared_.Evict({storage.footprint}, first_error) == Bytes())
      return block.status();
  }
}

void Residency::Attach(StorageRecord& storage, const Allocation& block) {
  transfers_.Attach(storage, block);
  in_area_ += AreaTakenBy(storage);
  Requeue(storage);
}

void Residency::Adopt(StorageRecord& storage, DeviceCopy copy) {
  transfers_.Adopt(storage, std::move(copy));
  in_area_ += AreaTakenBy(storage);
  Requeue(storage);
}

void Residency::Protect(UnitId unit, Priority why) {
  if (UnitRecord* const record = table_.FindOrNull(unit))
    ChangeProtection(*record, 1, why == Priority::kHinted ? 1 : 0);
}

void Residency::Unprotect(UnitId unit, Priority why) {
  if (UnitRecord* const record = table_.FindOrNull(unit))
    ChangeProtection(*record, -1, why == Priority::kHinted ? -1 : 0);
}

void Residency::UnprotectAll(UnitRecord& unit) {
  ChangeProtection(unit, -static_cast<int>(unit.protections), -static_cast<int>(unit.hints));
}

void Residency::ChangeProtection(UnitRecord& unit, int protections, int hints) {
  unit.protections += protections;
  unit.hints += hints;
  for (const UnitRecord::Member& member : unit.members) {
    member.storage->protections += protections;
    member.storage->hints += hints;
    if (!member.storage->resident) Requeue(*member.storage);
  }
}

Fetched Residency::Prefetch(UnitId unit) {
  awaits_pool_ = false;
  Fetched fetched = Fetched::kForGood;
  const UnitRecord* const record = table_.FindOrNull(unit);
  if (record == nullptr) return fetched;
  for (const UnitRecord::Member& member : record->members) {
    // An error waits until a lease needs the storage, and meets it again.
    if (!Fetch(*member.storage, Priority::kExpected).ok()) {
      fetched = Fetched::kNo;
      break;
    }
    if (!member.storage->resident) fetched = Fetched::kForNow;
  }
  return transfers_.SealLoads().ok() ? fetched : Fetched::kNo;
}

void Residency::ForgiveWastedPrefetches() {
  for (StorageRecord* storage : table_.Storages()) {
    storage->awaiting_use = false;
    storage->wasted_prefetches = storage->prefetch_ban = 0;
  }
}

std::optional<EvictionQueue::Rank> Residency::RankOf(const StorageRecord& storage) const {
  // Adopted memory from elsewhere is not in the budget, so evicting it would make no room.
  if (storage.device.block.data() == nullptr || !storage.leases.empty() || storage.holds > 0)
    return std::nullopt;
  if (dormant_) return Rank::kIdle;
  if (storage.resident) return Rank::kResident;
  if (storage.hints > 0) return Rank::kHinted;
  return storage.protections > 0 ? Rank::kPrefetched : Rank::kIdle;
}

void Residency::Requeue(StorageRecord& storage) {
  const std::optional<Rank> rank = RankOf(storage);
  if (!rank) {
    EvictionQueue::Remove(storage);
  } else if (!storage.queued() || storage.rank() != *rank) {
    shared_.queue.Push(owner_, storage, *rank);
  }
}

void Residency::QueueFirst(StorageRecord& storage, Rank rank) {
  shared_.queue.PushUrgent(owner_, storage, rank);
}

void Residency::NoteUse(StorageRecord& storage) {
  if (std::exchange(storage.awaiting_use, false)) storage.wasted_prefetches = 0;
  if (storage.prefetch_ban > 0) --storage.prefetch_ban;
}

void Residency::RankByUse(StorageRecord& storage, uint64_t pass) {
  const double earlier = HeatOf(storage, pass);
  if (std::exchange(storage.newcomer, false) && storage.queued() && storage.rank() == Rank::kIdle) {
    const auto& victim = static_cast<StorageRecord&>(*shared_.queue.Next(Rank::kIdle, &owner_));
    if (earlier <= HeatOf(victim, pass)) QueueFirst(storage, Rank::kIdle);
  }
  storage.heat = earlier + 1;
  storage.heat_pass = pass;
}

void Residency::WriteBehind(StorageRecord& storage) {
  if (!streams_ || !storage.queued() || storage.rank() != Rank::kIdle) return;
  transfers_.Reap(storage);
  const bool dirty = storage.state == StorageState::kDirty;
  if (storage.state == StorageState::kEmpty) {
    QueueFirst(storage, Rank::kIdle);  // It costs nothing to evict.
  } else if (dirty ? TransferEngine::NeedsHome(storage) : IsCacheable(storage)) {
    shared_.homeless.push_back(storage.weak_from_this());
  } else if (dirty) {
    // If this fails, so will the eviction, which has a caller to tell.
    transfers_.Store(storage).IgnoreError();
  }
}

bool Residency::IsCacheable(const StorageRecord& storage) const {
  return cache_files_ && storage.home.checkpoint != nullptr &&
         storage.state == StorageState::kClean && storage.aliases.empty();
}

absl::Status Residency::Drop(StorageRecord& storage) {
  const Bytes taken = AreaTakenBy(storage);
  TG_RETURN_IF_ERROR(transfers_.Drop(storage));
  storage.dropped_in_epoch = epoch_;
  in_area_ -= taken;
  storage.awaiting_use = false;
  lost_prefetch_ = lost_prefetch_ || storage.protections > 0 || storage.resident;
  EvictionQueue::Remove(storage);
  return absl::OkStatus();
}

absl::Status Residency::Evict(StorageRecord& storage) {
  // The ban doubles each time, so a prefetch that is always wasted costs next to nothing.
  constexpr uint8_t kMostDoublings = 7;
  const bool wasted = storage.awaiting_use;
  TG_RETURN_IF_ERROR(Drop(storage));
  if (storage.resident) fragmentation_.NoteEvictedResident(storage.footprint);
  if (wasted) {
    storage.prefetch_ban = uint8_t{1} << storage.wasted_prefetches;
    if (storage.wasted_prefetches < kMostDoublings) ++storage.wasted_prefetches;
  }
  return absl::OkStatus();
}

absl::Status Residency::CheckInvariants() const {
  Bytes in_area;
  Bytes in_pool;
  for (const StorageRecord* storage : table_.Storages()) {
    const auto broken = [&](std::string_view rule) {
      return absl::InternalError(
          absl::StrCat(Quote(storage->name), ", which is ", NameOf(storage->state), ", ", rule));
    };
    const StorageState state = storage->state;
    const bool dirty = state == StorageState::kDirty;
    const bool on_device =
        dirty || state == StorageState::kClean || state == StorageState::kLoading;
    if (on_device && !storage->device.exists()) return broken("has no device memory");
    if ((state == StorageState::kLoading) != (storage->device.load != nullptr))
      return broken("disagrees with its record of a load");
    // A part's contents may so far be only in its dirty whole.
    if (state != StorageState::kEmpty && !dirty && storage->size > Bytes() &&
        !storage->whole->home.exists() && storage->whole->state != StorageState::kDirty)
      return broken("has no home");
    const auto is_dirty = [](const StorageRecord* alias) {
      return alias->state == StorageState::kDirty;
    };
    if (dirty && std::ranges::any_of(storage->aliases, is_dirty))
      return broken("has a dirty alias");
    if (RankOf(*storage) != (storage->queued() ? std::optional(storage->rank()) : std::nullopt))
      return broken("has the wrong place in the eviction queue");
    in_area += AreaTakenBy(*storage);
    in_pool += storage->device.block.size();
  }
  if (in_area == in_area_ && in_pool == transfers_.pool_bytes()) return absl::OkStatus();
  return absl::InternalError("the storages on the device do not add up to the totals");
}

}  // namespace tidegate::internal
