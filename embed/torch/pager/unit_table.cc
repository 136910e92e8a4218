#include "tidegate/torch/pager/unit_table.h"

#include <algorithm>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

size_t Footprint(const Members& members) {
  constexpr size_t kPage = 4096;
  size_t pages = 0;
  for (const Member& member : members) pages += (member.contents->size() + kPage - 1) / kPage;
  return pages * kPage;
}

Unit::Unit(Members members, const char* name, bool on_demand)
    : members_(std::move(members)),
      footprint_(Footprint(members_)),
      declared_(name != nullptr),
      on_demand_(on_demand) {
  std::vector<tg_storage> reads;
  std::vector<tg_storage> writes;
  for (const Member& member : members_)
    (member.written ? writes : reads).push_back(*member.contents->id());
  const Contents& first = *members_.front().contents;
  tg_offloader* const offloader = first.pager().offloader();
  if (!declared_) name = first.name().c_str();
  Check(on_demand
            ? tg_offloader_add_unit_on_demand(offloader, name, reads.data(), reads.size(), &id_)
            : tg_offloader_add_unit(offloader, name, reads.data(), reads.size(), writes.data(),
                                    writes.size(), &id_));
}

Unit::~Unit() { tg_offloader_remove_unit(members_.front().contents->pager().offloader(), id_); }

bool Unit::Has(const Members& wanted) const {
  return std::ranges::all_of(wanted, [this](const Member& member) {
    return std::ranges::find(members_, member) != members_.end();
  });
}

std::byte* Lease::AddressOf(const Contents& contents) const {
  void* address = nullptr;
  Check(tg_lease_address(lease_.get(), *contents.id(), &address));
  return static_cast<std::byte*>(address);
}

std::shared_ptr<const Unit> UnitTable::Find(const Members& members) const {
  const MutexLock lock(mu_);
  const auto known = by_member_.find(members.front().contents.get());
  if (known == by_member_.end()) return nullptr;
  for (const std::shared_ptr<const Unit>& unit : known->second) {
    if ((unit->declared() || unit->members().size() == members.size()) && unit->Has(members))
      return unit;
  }
  return nullptr;
}

std::shared_ptr<const Unit> UnitTable::Add(const Members& members, const char* name,
                                           bool on_demand) {
  const MutexLock lock(mu_);
  for (const std::shared_ptr<const Unit>& unit : by_member_[members.front().contents.get()]) {
    if (unit->members().size() == members.size() && unit->Has(members)) return unit;
  }
  for (const Member& member : members) {
    const auto routes = [](const auto& unit) { return unit->declared() && unit->on_demand(); };
    on_demand = on_demand || member.contents->is_part() ||
                (name == nullptr && std::ranges::any_of(by_member_[member.contents.get()], routes));
  }
  on_demand = on_demand && std::ranges::none_of(members, &Member::written);
  auto unit = std::make_shared<const Unit>(members, name, on_demand);
  for (const Member& member : members) by_member_[member.contents.get()].push_back(unit);
  return unit;
}

void UnitTable::Forget(const Contents& contents) {
  // Declared before the lock, since removing a unit's last storage can wait for a transfer.
  Units dropped;
  const MutexLock lock(mu_);
  auto entry = by_member_.extract(&contents);
  if (!entry) return;
  dropped = std::move(entry.mapped());
  for (const std::shared_ptr<const Unit>& unit : dropped) {
    for (const Member& member : unit->members()) {
      if (member.contents.get() != &contents) std::erase(by_member_[member.contents.get()], unit);
    }
  }
}

}  // namespace tidegate::pytorch
