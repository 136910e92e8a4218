#include "tidegate/adapters/dlpack.h"

#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/embed/adapters/dlpack_tensor.h"
#include "tidegate/embed/internal/embedded_runtime.h"

namespace tidegate::internal {
namespace {

// CUDA's handles, which DLPack uses as they are.
constexpr intptr_t kLegacyStream = 1;
constexpr intptr_t kPerThreadStream = 2;

// One owner of a tensor, which works on a stream or, with none, on the host.
struct User {
  User(std::shared_ptr<DlpackTensor> shared, std::optional<Stream> on)
      : tensor(std::move(shared)), stream(on) {}
  User(const User&) = delete;
  User& operator=(const User&) = delete;
  ~User() {
    if (stream) tensor->NoteUse(*stream);
  }

  const std::shared_ptr<DlpackTensor> tensor;
  const std::optional<Stream> stream;
};

struct TensorHandle : User {
  static constexpr const char* kKind = "tensor";
  using User::User;

  // Weak, because a garbage collector must not decide when the runtime closes.
  std::weak_ptr<EmbeddedRuntime> runtime;
};

template <typename Managed>
struct Exported : User {
  using User::User;

  Managed managed{};  // NOLINT(bugprone-invalid-enum-default-initialization): set below.
};

constinit HandleTable<tg_dlpack, TensorHandle, 'D', 1 << 16> tensors;

template <typename Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;

DLDevice DeviceOf(EmbeddedRuntime& runtime, int index) {
  const DeviceInfo& info = runtime.runtime().device_info();
  if (info.host_accessible) return {kDLCPU, 0};
  return {info.name.starts_with("cuda:") ? kDLCUDA : kDLExtDev, index};
}

absl::StatusOr<Stream> StreamOf(EmbeddedRuntime& runtime, tg_stream native, const DLDevice& near) {
  const auto number = reinterpret_cast<intptr_t>(native);
  if (DeviceOf(runtime, 0).device_type != kDLCUDA) return runtime.Resolve(native);
  if (number == kPerThreadStream) {
    return absl::InvalidArgumentError(
        "a shared tensor cannot be on CUDA's per-thread stream, because any thread may delete it. "
        "Use another stream.");
  }
  if (near.device_type != kDLCUDA || (number != 0 && number != kLegacyStream))
    return runtime.Resolve(native);
  // Each device has a default stream behind this handle, and the tensor's is meant.
  TG_ASSIGN_OR_RETURN(const int device, runtime.DeviceOf(near.device_id));
  return runtime.sync().ImportStream({native, device}, Import::kEager);
}

// Makes a handle for the tensor. If that fails, the handle has not taken ownership of any memory.
absl::StatusOr<tg_dlpack*> Open(const std::shared_ptr<EmbeddedRuntime>& runtime,
                                std::shared_ptr<DlpackTensor> tensor, const Stream& stream) {
  auto handle = std::make_unique<TensorHandle>(std::move(tensor), stream);
  handle->runtime = runtime;
  return tensors.Add(std::move(handle));
}

absl::StatusOr<tg_dlpack*> Allocate(const tg_runtime* handle, DLTensor view, tg_stream native) {
  TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(handle));
  EmbeddedRuntime& runtime = *owner->embedded;
  TG_ASSIGN_OR_RETURN(const Bytes size, CompactSize(view));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(runtime, native, view.device));
  TG_ASSIGN_OR_RETURN(Pool pool, runtime.PoolOf(stream.device()));
  TG_ASSIGN_OR_RETURN(const Allocation memory, pool.Allocate(size, stream, {.label = "DLPack"}));
  view.data = memory.data();
  view.device = DeviceOf(runtime, stream.device());
  auto tensor = std::make_shared<DlpackTensor>(runtime.runtime().shared_sync(), view, 0);
  // A deleter cannot report an error. If the free fails, the memory is simply never reused.
  tensor->Own([pool = std::move(pool), memory](SyncManager&, const Fence& uses) mutable {
    pool.Free(memory, uses).IgnoreError();
  });
  return Open(owner->embedded, std::move(tensor), stream);
}

absl::Status CheckReachable(const DLDevice& device, const DLDevice& ours) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost ||
      (device.device_type == ours.device_type && device.device_id == ours.device_id)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("the tensor is on DLPack device (", device.device_type, ", ", device.device_id,
                   "), but the stream is on (", ours.device_type, ", ", ours.device_id, ")"));
}

template <typename Managed>
absl::StatusOr<tg_dlpack*> Adopt(const tg_runtime* handle, Managed* managed, tg_stream native) {
  TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(handle));
  EmbeddedRuntime& runtime = *owner->embedded;
  TG_RETURN_IF_ERROR(NotNull(managed, "the managed tensor"));
  uint64_t flags = 0;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      return absl::UnimplementedError(absl::StrCat(
          "the tensor is from DLPack ", managed->version.major, ", not ", DLPACK_MAJOR_VERSION));
    }
    // IS_COPIED says that one consumer owns the memory alone, which is untrue once we share the
    // tensor.
    flags = managed->flags & ~DLPACK_FLAG_BITMASK_IS_COPIED;
  }
  const DLTensor& view = managed->dl_tensor;
  TG_ASSIGN_OR_RETURN(const Bytes size, CompactSize(view));
  if (size != Bytes()) TG_RETURN_IF_ERROR(NotNull(view.data, "the tensor's data"));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(runtime, native, view.device));
  TG_RETURN_IF_ERROR(CheckReachable(view.device, DeviceOf(runtime, stream.device())));

  const auto tensor = std::make_shared<DlpackTensor>(runtime.runtime().shared_sync(), view, flags);
  TG_ASSIGN_OR_RETURN(tg_dlpack* const opened, Open(owner->embedded, tensor, stream));
  if (managed->deleter == nullptr) return opened;
  tensor->Own([managed](SyncManager& sync, const Fence& uses) {
    const auto release = [managed] { managed->deleter(managed); };
    // Releasing at once also works after the runtime is closed, when no more callbacks run.
    if (sync.IsComplete(uses)) {
      release();
    } else {
      sync.ReleaseWhenComplete(uses, release).IgnoreError();
    }
  });
  return opened;
}

// Makes the consumer follow the tensor's work so far, and returns its stream if it has one.
absl::StatusOr<std::optional<Stream>> HandOver(const TensorHandle& from, intptr_t consumer) {
  const std::shared_ptr<EmbeddedRuntime> runtime = from.runtime.lock();
  if (runtime == nullptr) return absl::FailedPreconditionError("the tensor's runtime was closed");
  if (consumer == TG_DLPACK_NO_WAIT) return from.stream;
  SyncManager& sync = runtime->sync();
  const DLDevice& device = from.tensor->view().device;
  if (consumer == TG_DLPACK_DEFAULT && device.device_type != kDLCUDA) {
    TG_RETURN_IF_ERROR(sync.HostWait(sync.Mark(*from.stream)));
    return std::nullopt;
  }
  TG_ASSIGN_OR_RETURN(const Stream stream,
                      StreamOf(*runtime, reinterpret_cast<tg_stream>(consumer), device));
  // Mark() works for a retired stream too, where Record() would fail. The wait records an event if
  // it needs one.
  TG_RETURN_IF_ERROR(sync.Wait(stream, sync.Mark(*from.stream)));
  return stream;
}

template <typename Managed>
absl::StatusOr<Managed*> Export(const tg_dlpack* handle, intptr_t consumer) {
  TG_ASSIGN_OR_RETURN(const TensorHandle* const from, tensors.Find(handle));
  if (!kVersioned<Managed> && from->tensor->flags() != 0) {
    return absl::FailedPreconditionError(
        "the tensor is read-only or padded, which DLManagedTensor cannot say. Use "
        "tg_dlpack_export().");
  }
  TG_ASSIGN_OR_RETURN(const std::optional<Stream> stream, HandOver(*from, consumer));
  auto exported = std::make_unique<Exported<Managed>>(from->tensor, stream);
  Managed& managed = exported->managed;
  if constexpr (kVersioned<Managed>) {
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.flags = from->tensor->flags();
  }
  managed.dl_tensor = from->tensor->view();
  managed.deleter = [](Managed* self) noexcept {
    if (self != nullptr) delete static_cast<Exported<Managed>*>(self->manager_ctx);
  };
  managed.manager_ctx = exported.release();
  return &managed;
}

}  // namespace
}  // namespace tidegate::internal

using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

tg_status tg_dlpack_allocate(tg_runtime* runtime, DLDataType type, int32_t ndim,
                             const int64_t* shape, tg_stream stream, tg_dlpack** tensor) {
  const DLTensor view = {
      .device = {kDLCPU, 0}, .ndim = ndim, .dtype = type, .shape = const_cast<int64_t*>(shape)};
  return Guard(tensor, [&] { return Allocate(runtime, view, stream); });
}

tg_status tg_dlpack_import(tg_runtime* runtime, DLManagedTensorVersioned* managed, tg_stream stream,
                           tg_dlpack** tensor) {
  return Guard(tensor, [=] { return Adopt(runtime, managed, stream); });
}

tg_status tg_dlpack_import_legacy(tg_runtime* runtime, DLManagedTensor* managed, tg_stream stream,
                                  tg_dlpack** tensor) {
  return Guard(tensor, [=] { return Adopt(runtime, managed, stream); });
}

tg_status tg_dlpack_view(tg_dlpack* tensor, DLTensor* view, uint64_t* flags) {
  if (flags != nullptr) *flags = 0;
  return Guard(view, [=]() -> absl::StatusOr<DLTensor> {
    TG_ASSIGN_OR_RETURN(const TensorHandle* const handle, tensors.Find(tensor));
    if (flags != nullptr) *flags = handle->tensor->flags();
    return handle->tensor->view();
  });
}

tg_status tg_dlpack_export(tg_dlpack* tensor, intptr_t consumer,
                           DLManagedTensorVersioned** managed) {
  return Guard(managed, [=] { return Export<DLManagedTensorVersioned>(tensor, consumer); });
}

tg_status tg_dlpack_export_legacy(tg_dlpack* tensor, intptr_t consumer, DLManagedTensor** managed) {
  return Guard(managed, [=] { return Export<DLManagedTensor>(tensor, consumer); });
}

tg_status tg_dlpack_close(tg_dlpack* tensor) {
  return Guard([=] { return tensors.Close(tensor); });
}
