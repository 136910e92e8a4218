// Makes tensors on one device, and keeps that device's small constants. A Runtime has one for each.
//
// A context is a handle: its copies share the constants. Tensors may outlive it. Thread-safe.

#ifndef TIDEGATE_MEMORY_TENSOR_CONTEXT_H_
#define TIDEGATE_MEMORY_TENSOR_CONTEXT_H_

#include <memory>
#include <optional>
#include <source_location>
#include <string>

#include "absl/status/statusor.h"
#include "tidegate/memory/blob.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/pool.h"
#include "tidegate/memory/tensor.h"
#include "tidegate/memory/tensor_options.h"

namespace tidegate {

namespace internal {
class ConstantCache;
class TensorDevice;
}  // namespace internal

struct WrapOptions {
  // What the memory holds, if the caller knows. It then needs no fetch until a tensor writes it.
  std::optional<HostTensor> value;
  // As for Blob::Wrap().
  SyncManager::Release deleter;
  std::string label;
};

class TensorContext {
 public:
  // The pool and the arena must be `sync`'s. Streams given to the methods are on the pool's device.
  static absl::StatusOr<TensorContext> Create(std::shared_ptr<SyncManager> sync, Pool pool,
                                              PinnedArena arena, TensorOptions options = {});

  // Makes a contiguous, uninitialised tensor, which takes its memory on first use.
  absl::StatusOr<Tensor> New(Dtype dtype, Shape shape, const Stream& stream,
                             std::string label = {}) const;

  // A writable tensor in storage of its own. It returns once the copy is queued, and keeps the data
  // alive. For a GPU it first copies the data to pinned memory, if the arena's budget allows.
  absl::StatusOr<Tensor> Upload(HostTensor value, const Stream& stream, std::string label = {},
                                std::source_location where = std::source_location::current()) const;

  // A tensor that refuses writes. Equal ones of up to Tensor::kSmall elements share their storage.
  absl::StatusOr<Tensor> Constant(HostTensor value, const Stream& stream) const;

  // Makes a tensor over the start of a blob, with the limits that Tensor::blob() describes.
  absl::StatusOr<Tensor> Over(Blob blob, Dtype dtype, Shape shape) const;

  // Makes a tensor over someone else's contiguous device memory, as Blob::Wrap() does. From then
  // on, write to that memory only through tensors.
  absl::StatusOr<Tensor> Wrap(void* data, Dtype dtype, Shape shape, const Stream& stream,
                              WrapOptions options = {}) const;

  int device() const;

 private:
  TensorContext() = default;

  std::shared_ptr<const internal::TensorDevice> device_;
  std::shared_ptr<internal::ConstantCache> constants_;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_TENSOR_CONTEXT_H_
