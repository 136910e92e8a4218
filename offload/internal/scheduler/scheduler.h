// What is behind an Offloader. It only puts the parts together, and takes them apart safely.
//
// The parts form three levels. Catalog, LeaseBroker and HostAccess are the operations: they take
// the arbiter's mutex, and do all the waiting, with the mutex released. A Model holds the state
// that they change, and the Arbiter holds what all models on a pool share. Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_SCHEDULER_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_SCHEDULER_H_

#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/offload/internal/scheduler/arbiter.h"
#include "tidegate/offload/internal/scheduler/catalog.h"
#include "tidegate/offload/internal/scheduler/host_access.h"
#include "tidegate/offload/internal/scheduler/lease_broker.h"
#include "tidegate/offload/internal/scheduler/model.h"
#include "tidegate/offload/internal/scheduler/write_back.h"
#include "tidegate/offload/offload_options.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::internal {

class Scheduler {
  struct Private {};

 public:
  static absl::StatusOr<std::shared_ptr<Scheduler>> Create(Runtime& runtime,
                                                           const OffloadOptions& options);

  Scheduler(Private, std::shared_ptr<Arbiter> arbiter, TransferEngine::Setup setup,
            const DeviceInfo& device, const OffloadOptions& options);

  // An error after a fork and during exit, when nothing else may be called.
  absl::Status CheckProcess() const { return process_.Check(); }

  Catalog& catalog() { return catalog_; }
  LeaseBroker& leases() { return leases_; }
  HostAccess& host() { return host_; }

  Pool& pool() { return pool_; }
  SyncManager& sync() const { return transfers_.sync(); }
  HomeAllocator& homes() const { return *transfers_.homes(); }
  bool host_accessible() const { return host_accessible_; }

  absl::StatusOr<Plan> plan();
  absl::StatusOr<Verdict> verdict(std::optional<Bytes> others);
  OffloadStats stats();
  absl::Status CheckInvariants();

 private:
  static void Destroy(std::unique_ptr<Scheduler> scheduler);
  std::unique_ptr<Model> Join(const OffloadOptions& options) ABSL_LOCKS_EXCLUDED(arbiter_->mu);
  // After an error, work may still be using its memory.
  absl::Status Close() ABSL_LOCKS_EXCLUDED(arbiter_->mu);

  const ProcessStamp process_;
  const std::shared_ptr<Arbiter> arbiter_;
  Pool pool_;
  const bool host_accessible_;
  // The storages of a closed model, whose homes must outlive the engine's threads.
  StorageRefs closed_storages_;
  TransferEngine transfers_;
  std::unique_ptr<Model> model_;
  HostAccess host_;
  Catalog catalog_;
  LeaseBroker leases_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_SCHEDULER_H_
