// Opens and closes one offloader's leases, and keeps its prefetching going. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_BROKER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_BROKER_H_

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/offload/internal/scheduler/arbiter.h"
#include "tidegate/offload/internal/scheduler/model.h"
#include "tidegate/offload/lease.h"

namespace tidegate::internal {

class LeaseBroker {
 public:
  LeaseBroker(Arbiter& arbiter, Model& model, DeviceInfo device, absl::Duration timeout);

  // Fills in the rest of `terms`, whose stream, access and source location are set.
  absl::Status Open(UnitId unit, LeaseTerms& terms) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  void Close(const LeaseTerms& terms) ABSL_LOCKS_EXCLUDED(arbiter_.mu);

  absl::Status Hint(UnitId unit) ABSL_LOCKS_EXCLUDED(arbiter_.mu);
  void EndPass() ABSL_LOCKS_EXCLUDED(arbiter_.mu);

  // How long leases have blocked for I/O workers' loads.
  absl::Duration waited() const ABSL_LOCKS_EXCLUDED(arbiter_.mu) {
    const MutexLock lock(arbiter_.mu);
    return waited_;
  }

 private:
  absl::Status CheckStream(const std::optional<Stream>& stream) const;

  // Between passes, empties the device of this model so that it is laid out afresh.
  void Compact() ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);

  // The steps of Open(), in order. After an error in any, the lease is not pinned.
  absl::Status Prepare(const LeaseTerms& terms, bool capturing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  // Null if the lease cannot make its stream wait.
  StallTimer::Wait TimeStall(const LeaseTerms& terms) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  absl::Status Admit(const LeaseTerms& terms) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  absl::Status FollowEarlierWork(const LeaseTerms& terms, bool capturing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  void NoteUses(const LeaseTerms& terms, bool capturing) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);

  // Waits on the host for what the lease's stream cannot wait for. A load that fails is tried
  // again.
  absl::Status AwaitOnHost(const LeaseTerms& terms) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  absl::Status AwaitWhilePrefetching(const Fence& fence) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  void Dismiss(const LeaseTerms& terms) ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  // It may release the mutex, to make homes for storages that are in the way.
  void RunAhead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(arbiter_.mu);
  void Label(Notice::What what, const LeaseTerms& terms) const;

  Arbiter& arbiter_;
  Model* const model_ ABSL_PT_GUARDED_BY(arbiter_.mu);
  SyncManager& sync_;
  const WddmWorkaround wddm_;
  const DeviceInfo device_;
  const int device_index_;
  const absl::Duration timeout_;
  const bool annotating_;

  uint64_t timed_repetition_ ABSL_GUARDED_BY(arbiter_.mu) = 0;
  absl::Duration waited_ ABSL_GUARDED_BY(arbiter_.mu);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_LEASE_BROKER_H_
