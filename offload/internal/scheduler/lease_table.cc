#include "tidegate/offload/internal/scheduler/lease_table.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

absl::Status Conflict(const StorageRecord& storage, bool writes, const StorageRecord& leased,
                      const LeaseUse& open) {
  const std::string what =
      &leased == &storage
          ? absl::StrCat("it is open ", open.stream ? "on another stream" : "on the host")
          : absl::StrCat(Quote(leased.name), ", which overlaps it, is open");
  return absl::FailedPreconditionError(absl::StrCat(
      "cannot ", writes ? "write " : "read ", Quote(storage.name), " while a lease to ",
      open.writes ? "write " : "read ", what, ". Close that lease first."));
}

absl::Status CheckAliases(const LeaseTerms& terms, const StorageRecord& storage, bool writes) {
  for (const StorageRecord* alias : storage.aliases) {
    for (const LeaseUse& open : alias->leases) {
      if (open.writes || writes) return Conflict(storage, writes, *alias, open);
    }
    if (writes && terms.unit->Find(alias->id) != nullptr) {
      return absl::InvalidArgumentError(
          absl::StrCat("unit ", Quote(terms.unit->name), " cannot write ", Quote(storage.name),
                       " and also use ", Quote(alias->name), ", which overlaps it"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckLease(const LeaseTerms& terms) {
  for (const UnitRecord::Member& member : terms.unit->members) {
    const StorageRecord& storage = *member.storage;
    const bool writes = Writes(terms, member);
    TG_RETURN_IF_ERROR(writes ? storage.CheckWritable() : storage.CheckReadable());
    for (const LeaseUse& open : storage.leases) {
      if (open.stream != terms.stream && (open.writes || writes))
        return Conflict(storage, writes, storage, open);
    }
    if (!storage.aliases.empty()) TG_RETURN_IF_ERROR(CheckAliases(terms, storage, writes));
  }
  return absl::OkStatus();
}

void AddLease(const LeaseTerms& terms) {
  for (const UnitRecord::Member& member : terms.unit->members)
    member.storage->leases.push_back({terms.stream, Writes(terms, member)});
}

void RemoveLease(const LeaseTerms& terms) {
  for (const UnitRecord::Member& member : terms.unit->members) {
    auto& leases = member.storage->leases;
    *std::ranges::find(leases, LeaseUse{terms.stream, Writes(terms, member)}) = leases.back();
    leases.pop_back();
  }
}

absl::Status CheckUnleased(const StorageRecord& storage) {
  const auto in_the_way = [](const StorageRecord* one) { return !one->leases.empty(); };
  const StorageRecord* leased = &storage;
  if (!in_the_way(leased)) {
    const auto alias = std::ranges::find_if(storage.aliases, in_the_way);
    if (alias == storage.aliases.end()) return absl::OkStatus();
    leased = *alias;
  }
  return absl::FailedPreconditionError(
      absl::StrCat(Quote(leased->name), " is leased. Close the lease first."));
}

}  // namespace tidegate::internal
