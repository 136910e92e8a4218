// The decisions behind an Offloader: what to load, when, and what makes room for it.
//
// It keeps three marks on the itinerary. Steps from `wanted_from_` to `wanted_to_` protect their
// storages from prefetching, and those before `fetched_to_` are loaded or loading. A storage that
// is neither resident, wanted nor leased is idle, and the longest idle goes first. That evicts
// nothing for the sake of a later step, and costs the same however many units there are.
//
// Every method goes through Do(). scheduler.cc has the model and its contents, scheduler_leases.cc
// the leases, scheduler_memory.cc the plan, prefetching and eviction, and scheduler_mapped.cc the
// homes that the caller writes to.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/io/page_map.h"
#include "tidegate/offload/internal/itinerary.h"
#include "tidegate/offload/internal/residence.h"
#include "tidegate/offload/internal/timing/stall_timer.h"
#include "tidegate/offload/lease.h"
#include "tidegate/offload/mapped_home.h"
#include "tidegate/offload/plan.h"

namespace tidegate::internal {

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  static absl::StatusOr<std::shared_ptr<Scheduler>> Create(Runtime& runtime,
                                                           const OffloadOptions& options);

  Scheduler(Runtime& runtime, Pool pool, std::shared_ptr<HomeAllocator> homes,
            const OffloadOptions& options, const Stream& in, const Stream& out);

  template <typename Method, typename... Arguments>
  std::invoke_result_t<Method, Scheduler&, Arguments...> Do(Method method,
                                                            Arguments&&... arguments) {
    TG_RETURN_IF_ERROR(process_.Check());
    const std::scoped_lock lock(mu_);
    ++depth_;
    const absl::Cleanup leave = [this] { --depth_; };
    return std::invoke(method, *this, std::forward<Arguments>(arguments)...);
  }

  absl::StatusOr<StorageId> AddStorage(std::string name, Bytes size, Home home);
  absl::StatusOr<UnitId> AddUnit(Unit unit);
  absl::Status SetOrder(std::vector<UnitUse> order, std::optional<size_t> passes);
  absl::Status Hold(std::string_view unit_name);
  absl::StatusOr<Plan> CheckedPlan();
  absl::Status Read(StorageId id, std::span<std::byte> to);
  absl::Status Write(StorageId id, std::span<const std::byte> from);
  absl::Status Discard(StorageId id);
  absl::Status FlushOne(StorageId id);
  absl::Status Reload(StorageId id);
  absl::Status Flush();
  absl::Status Park();
  absl::StatusOr<OffloadStats> Stats();
  absl::StatusOr<Verdict> Judge(std::optional<Bytes> others);

  absl::StatusOr<StorageId> AddMappedStorage(std::string name, std::shared_ptr<MappedHome> mapped);
  absl::StatusOr<size_t> TakeWrites(std::optional<std::span<const StorageId>> ids);

  absl::StatusOr<Lease> Acquire(LeaseTerms terms);
  absl::Status Release(const LeaseTerms& terms);
  absl::StatusOr<std::span<std::byte>> Find(const LeaseTerms& terms, StorageId id, bool to_write);

  absl::Status Prefetch(UnitId unit);
  absl::Status EndPass();

 private:
  struct OpenLease {
    friend bool operator==(const OpenLease&, const OpenLease&) = default;

    // Unset for the host.
    std::optional<Stream> stream;
    bool writes = false;
  };

  struct Storage : Copies {
    bool idle() const { return has_memory() && !resident && wanted == 0 && leases.empty(); }

    absl::Status CheckWritable() const;

    StorageId id{};
    // It is mapped from a file, so a change on the device would never show there.
    bool read_only = false;
    bool resident = false;
    bool held = false;
    // By how many steps and Prefetch() calls.
    uint32_t wanted = 0;
    absl::InlinedVector<OpenLease, 2> leases;
    // Its node, which is in idle_ or in busy_.
    std::list<Storage*>::iterator node;
    bool listed_idle = false;
  };

  struct Member {
    Storage* storage = nullptr;
    bool written = false;
  };
  // A unit's storages that are not empty, each once, by number.
  using Members = std::vector<Member>;

  // What may be evicted, least harmful first.
  enum class Reach : uint8_t { kIdle, kPrefetched, kResident };
  // For a step that is expected, for one that the caller announced, and for a lease.
  enum class Urgency : uint8_t { kExpected, kAnnounced, kNeeded };

  // --- scheduler.cc

  static void Destroy(std::unique_ptr<Scheduler> scheduler);
  absl::Status Close();
  // For a call that takes `size` bytes of it, if given.
  absl::StatusOr<Storage*> FindUnleased(StorageId id, std::optional<size_t> size);
  absl::Status TooSmall(const Plan& plan, UnitId unit) const;

  // --- scheduler_leases.cc

  static OpenLease OpenLeaseOf(const LeaseTerms& terms, const Member& member);
  absl::Status CheckTerms(const LeaseTerms& terms);
  void Count(const LeaseTerms& terms, bool opening);
  // Tells the meter of a lease that has just been visited. Null if it cannot have to wait.
  StallTimer::Wait Meter(const LeaseTerms& terms);
  absl::Status Bring(const LeaseTerms& terms);
  absl::Status AwaitLoad(Storage& storage);
  absl::Status OrderAfterEarlierUses(const LeaseTerms& terms);

  // --- scheduler_mapped.cc

  absl::Status Adopt(Storage& storage, const TouchedPages& touched);

  // --- scheduler_memory.cc

  absl::StatusOr<Plan> PlanWithin(Bytes limit, Bytes others);
  // Makes a new plan if the model, the order, the budget or others' share of it has changed.
  absl::Status Refresh();
  void LayOut(bool fits);
  Bytes OthersLive() const;

  void Want(UnitId unit, int change);
  // Brings the marks up to the itinerary's next step.
  void CatchUp();
  void WantNothing();
  // Returns whether the unit had been announced.
  bool Withdraw(UnitId announced);
  void FetchAhead();
  absl::Status Fetch(UnitId unit, Urgency urgency);
  absl::Status GiveMemory(Storage& storage, Urgency urgency);

  // Returns how much it freed. A storage that cannot go is passed over, and `trouble` says why.
  Bytes Evict(Bytes wanted, Reach reach, absl::Status& trouble);
  Bytes EvictForOthers(Bytes wanted);
  absl::Status Drop(Storage& storage);
  void Relist(Storage& storage);

  const ProcessStamp process_;
  const std::shared_ptr<SyncManager> sync_;
  Pool pool_;
  Budget budget_;
  const DeviceInfo device_;
  const Bytes reserved_;
  Budget::EvictorId evictor_{};

  // Allocating runs evictors, which may call back in. It guards all that follows.
  std::recursive_timed_mutex mu_;
  int depth_ = 0;

  PlanRequest request_;
  std::optional<size_t> passes_;
  bool order_declared_ = false;
  std::deque<Storage> storages_;
  std::vector<Members> units_;

  // What has happened since the last plan.
  bool order_changed_ = true;
  bool needs_layout_ = true;
  Bytes planned_limit_;
  Bytes planned_others_;
  Bytes others_peak_;
  bool streams_ = false;
  // The room for storages that are not resident, and what they take.
  Bytes area_;
  Bytes in_area_;

  Itinerary itinerary_;
  uint64_t wanted_from_ = 0;
  uint64_t fetched_to_ = 0;
  uint64_t wanted_to_ = 0;
  std::vector<UnitId> announced_;
  // It has just jumped to an announced unit, so the order says little about what comes next.
  bool led_by_caller_ = false;
  std::list<Storage*> idle_;
  std::list<Storage*> busy_;
  size_t next_victim_ = 0;
  uint64_t leases_taken_ = 0;
  uint64_t misses_ = 0;

  StallTimer meter_;
  uint64_t metered_pass_ = 0;
  // The work under the lease that closed last.
  Point last_work_;

  // Last, so that its threads end first.
  Residence residence_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_H_
