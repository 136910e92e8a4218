#include "tidegate/runtime/runtime.h"

#include <utility>

#include "absl/memory/memory.h"
#include "tidegate/runtime/internal/environment.h"

namespace tidegate {

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Open(std::string_view device,
                                                       const RuntimeOptions& options) {
  TG_ASSIGN_OR_RETURN(DeviceChoice choice, ChooseDevice(device, options.granule));
  return Open(std::move(choice), options);
}

absl::StatusOr<std::unique_ptr<Runtime>> Runtime::Open(DeviceChoice device,
                                                       const RuntimeOptions& options) {
  if (device.backend == nullptr) return absl::InvalidArgumentError("the backend is null");
  TG_ASSIGN_OR_RETURN(const bool check_all, internal::EnvironmentSwitch("TIDEGATE_CHECK", false));
  // The tracer is wrapped first, so that the checker sees none of the tracer's own calls.
  if (options.tracer) device.backend = options.tracer->Wrap(device.backend);
  std::shared_ptr<Checker> checker;
  if (options.check || check_all) {
    device.backend = checker = Checker::Create(device.backend, options.checker);
  }
  TG_ASSIGN_OR_RETURN(DeviceInfo info, device.backend->DescribeDevice(device.device));
  std::shared_ptr<SyncManager> sync = SyncManager::Create(device.backend, options.sync);
  TG_RETURN_IF_ERROR(sync->CheckRunning());
  TG_ASSIGN_OR_RETURN(Pool pool, Pool::Create(sync, Budget(options.budget, *options.sync.clock),
                                              device.device, options.pool));
  return absl::WrapUnique(new Runtime(std::move(device), checker.get(), std::move(info),
                                      std::move(sync), std::move(pool), options));
}

Runtime::Runtime(DeviceChoice choice, const Checker* checker, DeviceInfo info,
                 std::shared_ptr<SyncManager> sync, Pool pool, const RuntimeOptions& options)
    : choice_(std::move(choice)),
      checker_(checker),
      tracer_(options.tracer),
      info_(std::move(info)),
      sync_(std::move(sync)),
      budget_per_device_(options.budget),
      pool_options_(options.pool),
      tensor_options_(options.tensors),
      pool_(std::move(pool)),
      arena_(sync_, Budget(options.host_budget, *options.sync.clock), options.arena) {}

// Blobs share the SyncManager and may outlive the runtime, so the manager is shut down here rather
// than by its own destructor.
Runtime::~Runtime() { sync_->Close(); }

absl::StatusOr<Pool> Runtime::pool(int device) {
  if (device == pool_.device()) return pool_;
  // This wait does nothing, except that it fails after a fork, when the lock may be held for ever.
  TG_RETURN_IF_ERROR(sync_->HostWait(Fence()));
  const internal::MutexLock lock(mu_);
  for (const Pool& pool : other_pools_) {
    if (pool.device() == device) return pool;
  }
  TG_ASSIGN_OR_RETURN(
      Pool pool, Pool::Create(sync_, Budget(budget_per_device_, *sync_->options().clock), device,
                              pool_options_));
  return other_pools_.emplace_back(std::move(pool));
}

absl::StatusOr<Pool> Runtime::NewPool(int device) {
  TG_ASSIGN_OR_RETURN(const Pool own, pool(device));
  TG_ASSIGN_OR_RETURN(Pool added, Pool::Create(sync_, own.budget(), device, pool_options_));
  if (own.expects_undeclared_uses()) added.ExpectUndeclaredUses();
  return added;
}

absl::StatusOr<Blob> Runtime::NewBlob(Bytes size, const Stream& stream, std::string label) {
  TG_RETURN_IF_ERROR(sync_->Check(stream));
  TG_ASSIGN_OR_RETURN(const Pool owner, pool(stream.device()));
  return Blob(owner, stream, size, std::move(label));
}

absl::StatusOr<HostBuffer> Runtime::NewHostBuffer(Bytes size, std::string label) {
  return HostBuffer::Allocate(arena_, size, std::move(label));
}

absl::StatusOr<TensorContext> Runtime::tensors(int device) {
  TG_ASSIGN_OR_RETURN(Pool owner, pool(device));
  const internal::MutexLock lock(mu_);
  for (const TensorContext& context : tensors_) {
    if (context.device() == device) return context;
  }
  TG_ASSIGN_OR_RETURN(TensorContext context,
                      TensorContext::Create(sync_, std::move(owner), arena_, tensor_options_));
  return tensors_.emplace_back(std::move(context));
}

absl::StatusOr<Tensor> Runtime::Upload(HostTensor value, const Stream& stream, std::string label,
                                       std::source_location where) {
  TG_RETURN_IF_ERROR(sync_->Check(stream));
  TG_ASSIGN_OR_RETURN(const TensorContext context, tensors(stream.device()));
  return context.Upload(std::move(value), stream, std::move(label), where);
}

}  // namespace tidegate
