#include "tidegate/offload/internal/scheduler/scheduler.h"

#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/blocking.h"
#include "tidegate/base/internal/leak.h"
#include "tidegate/base/internal/thread.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<Scheduler>> Scheduler::Create(Runtime& runtime,
                                                             const OffloadOptions& options) {
  SyncManager& sync = runtime.sync();
  const DeviceInfo& device = runtime.device_info();
  TransferEngine::Setup setup = {.sync = runtime.shared_sync(),
                                 .pool = runtime.pool(),
                                 .host_accessible = device.host_accessible};
  const auto make_arbiter = [&] { return std::make_shared<Arbiter>(setup.pool, device); };
  std::shared_ptr<Arbiter> arbiter;
  if (options.budget) {
    const Budget budget(*options.budget, *sync.options().clock);
    TG_ASSIGN_OR_RETURN(setup.pool,
                        Pool::Create(setup.sync, budget, runtime.device(), options.pool));
    arbiter = make_arbiter();
  } else {
    TG_ASSIGN_OR_RETURN(arbiter, runtime.Shared<Arbiter>(make_arbiter));
  }
  TG_ASSIGN_OR_RETURN(setup.homes, HomeAllocator::Create(runtime, options));
  TG_ASSIGN_OR_RETURN(setup.wddm, WddmWorkaround::For(sync, runtime.device()));
  TG_ASSIGN_OR_RETURN(setup.load_stream, runtime.NewStream("load"));
  absl::Cleanup retire = [&] { sync.Retire(setup.load_stream).IgnoreError(); };
  TG_ASSIGN_OR_RETURN(setup.store_stream, runtime.NewStream("write back"));
  std::move(retire).Cancel();
  return std::shared_ptr<Scheduler>(
      std::make_unique<Scheduler>(Private{}, std::move(arbiter), std::move(setup), device, options)
          .release(),
      [](Scheduler* last) { Destroy(std::unique_ptr<Scheduler>(last)); });
}

Scheduler::Scheduler(Private, std::shared_ptr<Arbiter> arbiter, TransferEngine::Setup setup,
                     const DeviceInfo& device, const OffloadOptions& options)
    : arbiter_(std::move(arbiter)),
      pool_(setup.pool),
      host_accessible_(device.host_accessible),
      transfers_(std::move(setup)),
      model_(Join(options)),
      host_(*arbiter_, *model_, pool_),
      catalog_(*arbiter_, *model_),
      leases_(*arbiter_, *model_, device, options.lease_timeout) {}

std::unique_ptr<Model> Scheduler::Join(const OffloadOptions& options) {
  const MutexLock lock(arbiter_->mu);
  auto model = std::make_unique<Model>(arbiter_->residency, transfers_, pool_, options);
  arbiter_->sharing.Join(*model);
  return model;
}

void Scheduler::Destroy(std::unique_ptr<Scheduler> scheduler) {
  if (!scheduler->process_.valid()) {
    Leak(std::move(scheduler));
    return;
  }
  absl::Status status;
  if (CallbackScope::active()) {
    // A callback's captures may hold the last lease, and a callback may not wait.
    Scheduler* const last = scheduler.release();
    absl::StatusOr<std::thread> closer =
        StartThread("tidegate-close", [last] { Destroy(std::unique_ptr<Scheduler>(last)); });
    if (closer.ok()) {
      closer->detach();
      return;
    }
    scheduler.reset(last);
    status = closer.status();
  } else {
    status = scheduler->Close();
  }
  if (status.ok()) return;
  scheduler->sync().options().warn(
      absl::StrCat("an offloader's memory is leaked: ", status.message()));
  Leak(std::move(scheduler));
}

absl::Status Scheduler::Close() {
  const absl::Duration timeout = sync().options().shutdown_timeout;
  MutexLock lock(arbiter_->mu);
  model_->prefetcher.Clear();
  closed_storages_ = RefsTo(model_->table.Storages());
  for (const std::shared_ptr<StorageRecord>& storage : closed_storages_) {
    TransferEngine::DiscardUnlessVisible(*storage);
  }
  absl::Status written = WriteBack(arbiter_->mu, transfers_, closed_storages_, timeout);

  absl::Status status;
  Fence uses;
  for (const std::shared_ptr<StorageRecord>& storage : closed_storages_) {
    TransferEngine::Discard(*storage);
    status.Update(model_->residency.Drop(*storage));
    EvictionQueue::Remove(*storage);
    storage->residency = nullptr;
    uses.Add(storage->home_uses.writes);
    uses.Add(storage->home_uses.reads);
  }
  arbiter_->sharing.Leave(*model_);
  model_.reset();
  lock.Unlock();

  TG_RETURN_IF_ERROR(status);
  if (absl::IsDeadlineExceeded(written)) return written;
  TG_RETURN_IF_ERROR(sync().HostWait(uses, timeout));
  if (!written.ok()) sync().options().warn(written.message());
  return absl::OkStatus();
}

absl::StatusOr<Plan> Scheduler::plan() {
  const MutexLock lock(arbiter_->mu);
  return arbiter_->sharing.PlanOf(*model_);
}

absl::StatusOr<Verdict> Scheduler::verdict(std::optional<Bytes> others) {
  const MutexLock lock(arbiter_->mu);
  return arbiter_->sharing.VerdictOn(*model_, others);
}

OffloadStats Scheduler::stats() {
  MutexLock lock(arbiter_->mu);
  OffloadStats stats = transfers_.stats();
  stats.misses = model_->residency.misses();
  lock.Unlock();
  stats.waited = leases_.waited();
  homes().AddTo(stats);
  const MemoryStats memory = pool_.stats();
  stats.reserved = memory.reserved;
  stats.peak_reserved = memory.peak_reserved;
  return stats;
}

absl::Status Scheduler::CheckInvariants() {
  const MutexLock lock(arbiter_->mu);
  for (const Model* model : arbiter_->sharing.models()) {
    TG_RETURN_IF_ERROR(model->table.CheckInvariants());
    TG_RETURN_IF_ERROR(model->residency.CheckInvariants());
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
