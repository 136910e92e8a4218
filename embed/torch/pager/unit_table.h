// Finds the offloader's unit for the storages that an operator takes.
//
// The offloader leases units and learns their order, so the same storages must give the same unit
// each time. A module's weights are declared as a unit, which serves every operator that only reads
// some of them. Any other set of storages becomes a unit when it is first used. A unit that only
// reads, and has a slice or a storage of a unit on demand, is on demand too. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_UNIT_TABLE_H_
#define TIDEGATE_EMBED_TORCH_PAGER_UNIT_TABLE_H_

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "tidegate/tidegate.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pager/contents.h"

namespace tidegate::pytorch {

struct Member {
  friend bool operator==(const Member&, const Member&) = default;

  std::shared_ptr<const Contents> contents;
  bool written = false;
};
// Of one pager, with no storage twice, and never empty.
using Members = c10::SmallVector<Member, 4>;

// What they take of a budget.
size_t Footprint(const Members& members);

class Unit {
 public:
  // With no name it takes its first member's, and is not a declared one.
  Unit(Members members, const char* name, bool on_demand);
  Unit(const Unit&) = delete;
  Unit& operator=(const Unit&) = delete;
  ~Unit();

  tg_unit id() const { return id_; }
  size_t footprint() const { return footprint_; }
  const Members& members() const { return members_; }
  bool declared() const { return declared_; }
  bool on_demand() const { return on_demand_; }
  bool Has(const Members& wanted) const;

 private:
  const Members members_;
  const size_t footprint_;
  const bool declared_;
  const bool on_demand_;
  tg_unit id_ = 0;
};

// Keeps its unit, and so the unit's storages, in the offloader until it closes.
class Lease {
 public:
  Lease(tg_lease* lease, std::shared_ptr<const Unit> unit)
      : unit_(std::move(unit)), lease_(lease, tg_lease_close) {}

  const Unit& unit() const { return *unit_; }
  // Null if the unit lacks them.
  std::byte* AddressOf(const Contents& contents) const;

 private:
  std::shared_ptr<const Unit> unit_;
  std::unique_ptr<tg_lease, decltype(&tg_lease_close)> lease_;
};

class UnitTable {
 public:
  // Null if there is none yet.
  std::shared_ptr<const Unit> Find(const Members& members) const;
  // Returns the unit that has exactly these members, which it adds if need be.
  std::shared_ptr<const Unit> Add(const Members& members, const char* name = nullptr,
                                  bool on_demand = false);
  // Drops every unit that has them.
  void Forget(const Contents& contents);

 private:
  using Units = std::vector<std::shared_ptr<const Unit>>;

  mutable Mutex mu_;
  std::unordered_map<const Contents*, Units> by_member_ TG_GUARDED_BY(mu_);
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_UNIT_TABLE_H_
