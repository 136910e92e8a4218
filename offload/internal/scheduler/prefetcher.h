// Decides which units to load ahead of their leases: hinted ones first, then the coming steps.
//
// It fetches the steps in order and stops at the first that does not fit. Each of those steps is
// protected until its turn, so nothing is evicted for the sake of a later step. As with a file's
// readahead, a wrong guess closes the window, and each right one doubles it. A lease costs the same
// however many units there are. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_PREFETCHER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_PREFETCHER_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tidegate/offload/internal/scheduler/access_order.h"

namespace tidegate::internal {

// Why a unit is fetched. The more urgent the reason, the more may be evicted for it.
enum class Priority : uint8_t { kExpected, kHinted, kLeased };

enum class Fetched : uint8_t {
  // Not all of the unit's loads could start.
  kNo,
  // It is loaded or loading, and will be evicted again.
  kForNow,
  // It is loaded or loading, and resident.
  kForGood,
};

class Prefetcher {
 public:
  // Carries out the decisions. It ignores units that have been removed.
  class Target {
   public:
    // Protections count: a unit stays protected until each Protect() has had its Unprotect().
    virtual void Protect(UnitId unit, Priority why) = 0;
    virtual void Unprotect(UnitId unit, Priority why) = 0;
    // Starts the unit's loads without waiting.
    virtual Fetched Prefetch(UnitId unit) = 0;

   protected:
    ~Target() = default;
  };

  // The most steps that it looks ahead. A jump costs a walk over those.
  static constexpr size_t kWidestWindow = 256;

  // The most hinted units on demand that it loads at a time. Each displaces one from the cache.
  static constexpr size_t kMostOnDemand = 3;

  explicit Prefetcher(Target& target) : target_(target) {}

  const AccessOrder& order() const { return order_; }
  // A `declared` order is still believed after the program has skipped some of its steps.
  void SetOrder(AccessOrder order, bool declared);

  // Tells it that the unit is being leased.
  void Visit(UnitId unit);
  // Protects the unit until its next lease. If a pass goes by without one, the hint is forgotten.
  void Hint(UnitId unit, bool on_demand = false);
  void EndPass();

  // Fetches as far ahead as there is room.
  void RunAhead();
  // Makes RunAhead() look again at the steps that it has fetched, since one has lost its copy.
  void Rewind() {
    fetched_to_ = protected_from_;
    resident_run_ = 0;
  }
  // Gives up all protections and hints.
  void Clear();

 private:
  struct HintRecord {
    UnitId unit;
    // The value of `leases_` at which it is forgotten.
    uint64_t expiry;
    bool on_demand;
  };

  // Forgets the unit's hint and those that have expired. Returns whether the unit had one.
  bool RetireHints(UnitId unit);
  void DropHints();
  void UnprotectPastSteps();

  Target& target_;
  AccessOrder order_;
  bool declared_ = false;
  size_t window_ = kWidestWindow;
  // The steps in [protected_from_, protected_to_) are protected, and those of them before
  // fetched_to_ are loaded or loading.
  uint64_t protected_from_ = 0;
  uint64_t fetched_to_ = 0;
  uint64_t protected_to_ = 0;
  // How many steps in a row were fetched for good. After a whole repetition, none is left to fetch.
  size_t resident_run_ = 0;
  std::vector<HintRecord> hints_;
  uint64_t leases_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_PREFETCHER_H_
