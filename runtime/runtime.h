// The entry point of the library. One call opens a backend, the ordering service, the pinned arena,
// and for each device a pool and a tensor context. It starts one polling thread, and takes no
// device memory until the first allocation.
//
// There is no hidden singleton, so runtimes can live side by side. Destroying one retires its
// streams and waits for their work; a blob that outlives it stays safe to drop. Thread-safe.

#ifndef TIDEGATE_RUNTIME_RUNTIME_H_
#define TIDEGATE_RUNTIME_RUNTIME_H_

#include <map>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>
#include <typeindex>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/status.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/check/checker.h"
#include "tidegate/device/trace/tracer.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/copy.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/pool.h"
#include "tidegate/memory/tensor_context.h"
#include "tidegate/runtime/device_choice.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

struct RuntimeOptions {
  // The limit on each device's memory.
  Bytes budget = Bytes::Unlimited();
  // The limit on the pinned arena.
  Bytes host_budget = Bytes::Unlimited();
  // The unit in which device memory is mapped. Unset leaves it to the backend: usually 2 MiB.
  std::optional<Bytes> granule;
  ArenaOptions arena;
  SyncOptions sync;
  // Wraps the backend in the race checker, as TIDEGATE_CHECK=1 in the environment does too.
  bool check = false;
  CheckOptions checker;
  TensorOptions tensors;
  // Records a timeline and the history of memory. A copy can write them after the runtime is gone.
  std::optional<Tracer> tracer;
  PoolOptions pool;
};

class Runtime {
 public:
  static absl::StatusOr<std::unique_ptr<Runtime>> Open(std::string_view device = "auto",
                                                       const RuntimeOptions& options = {});
  // Opens a runtime over a backend that the caller supplies. `options.granule` is not used.
  static absl::StatusOr<std::unique_ptr<Runtime>> Open(DeviceChoice device,
                                                       const RuntimeOptions& options = {});

  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  // The device that was chosen, on which streams and memory are unless another is named.
  int device() const { return choice_.device; }
  const DeviceInfo& device_info() const { return info_; }
  const std::string& device_note() const { return choice_.note; }

  // Submit work through this backend, and not through one that it wraps: the checker and the tracer
  // would not see those calls.
  Backend& backend() const { return *choice_.backend; }
  // Null unless checking is on.
  const Checker* checker() const { return checker_; }
  // Null unless tracing is on.
  const Tracer* tracer() const { return tracer_ ? &*tracer_ : nullptr; }
  SyncManager& sync() const { return *sync_; }
  const std::shared_ptr<SyncManager>& shared_sync() const { return sync_; }
  Pool& pool() { return pool_; }
  // Another device's pool, which is created on first use.
  absl::StatusOr<Pool> pool(int device);
  // Another pool with the options of the device's own, under the same budget. Use one for memory
  // that is to be paused apart from the rest.
  absl::StatusOr<Pool> NewPool(int device);
  absl::StatusOr<Pool> NewPool() { return NewPool(device()); }
  PinnedArena& arena() { return arena_; }

  absl::StatusOr<Stream> NewStream(std::string_view name) {
    return sync_->NewStream(name, device());
  }

  // A blob on the stream's device, which takes its memory on first use.
  absl::StatusOr<Blob> NewBlob(Bytes size, const Stream& stream, std::string label = {});
  absl::StatusOr<HostBuffer> NewHostBuffer(Bytes size, std::string label = {});

  // Returns the context that makes a device's tensors and caches its constants. It is created on
  // first use.
  absl::StatusOr<TensorContext> tensors(int device);
  absl::StatusOr<TensorContext> tensors() { return tensors(device()); }
  // TensorContext::Upload() on the stream's device.
  absl::StatusOr<Tensor> Upload(HostTensor value, const Stream& stream, std::string label = {},
                                std::source_location where = std::source_location::current());

  // The one T that this runtime's clients share, such as the arbiter of its offloaders. `make`
  // creates it unless someone still holds one, and must not call the runtime's other locking
  // methods. The runtime itself does not keep it alive.
  template <typename T, typename Make>
  absl::StatusOr<std::shared_ptr<T>> Shared(Make make) {
    TG_RETURN_IF_ERROR(sync_->HostWait(Fence()));  // Fails after a fork, when mu_ may be held.
    const internal::MutexLock lock(mu_);
    std::weak_ptr<void>& slot = shared_[typeid(T)];
    if (std::shared_ptr<void> existing = slot.lock()) return std::static_pointer_cast<T>(existing);
    TG_ASSIGN_OR_RETURN(std::shared_ptr<T> made, absl::StatusOr<std::shared_ptr<T>>(make()));
    slot = made;
    return made;
  }

 private:
  Runtime(DeviceChoice choice, const Checker* checker, DeviceInfo info,
          std::shared_ptr<SyncManager> sync, Pool pool, const RuntimeOptions& options);

  const DeviceChoice choice_;
  // Owned by choice_.
  const Checker* const checker_;
  const std::optional<Tracer> tracer_;
  const DeviceInfo info_;
  const std::shared_ptr<SyncManager> sync_;
  const Bytes budget_per_device_;
  const PoolOptions pool_options_;
  const TensorOptions tensor_options_;
  Pool pool_;
  PinnedArena arena_;

  internal::Mutex mu_;
  std::vector<Pool> other_pools_ ABSL_GUARDED_BY(mu_);
  std::vector<TensorContext> tensors_ ABSL_GUARDED_BY(mu_);
  std::map<std::type_index, std::weak_ptr<void>> shared_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate

#endif  // TIDEGATE_RUNTIME_RUNTIME_H_
