// Which leases are open on each storage, and which new ones would conflict with them.
//
// The table is spread over the storages' `leases`, so a lease costs nothing for storages that it
// does not cover. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_TABLE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_TABLE_H_

#include "absl/status/status.h"
#include "tidegate/offload/internal/scheduler/storage_table.h"
#include "tidegate/offload/lease.h"

namespace tidegate::internal {

inline bool Writes(const LeaseTerms& terms, const UnitRecord::Member& member) {
  return member.written || terms.access == LeaseAccess::kWrite;
}

// Refuses to read what has no contents, to write what is read-only, and to conflict with an open
// lease. Leases on one stream never conflict, unless they reach the same bytes through two
// storages, which have separate device copies.
absl::Status CheckLease(const LeaseTerms& terms);

void AddLease(const LeaseTerms& terms);
void RemoveLease(const LeaseTerms& terms);

// For the host's access to a storage: refuses if it or an alias is leased.
absl::Status CheckUnleased(const StorageRecord& storage);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_TABLE_H_
