// Gets device memory for a lease that does not fit at once, by waiting its turn.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ADMISSION_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ADMISSION_H_

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/offload/internal/scheduler/arbiter.h"
#include "tidegate/offload/internal/scheduler/model.h"
#include "tidegate/offload/lease.h"

namespace tidegate::internal {

// Pins the lease's storages against eviction, or lets them go.
void Pin(Model& model, const LeaseTerms& terms);
void Unpin(Model& model, const LeaseTerms& terms);

// Starts the loads of a pinned lease whose storages all have device memory. It releases the mutex
// if one of them needs a home first.
absl::Status StartLoads(Arbiter& arbiter, Model& model, const LeaseTerms& terms)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu);

// Queues a lease that is not pinned. On success it is pinned, and its loads have started. While
// other threads' leases take the room, it waits up to `timeout` for them to close.
absl::Status AdmitInTurn(Arbiter& arbiter, Model& model, const LeaseTerms& terms,
                         absl::Duration timeout) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter.mu);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_ADMISSION_H_
