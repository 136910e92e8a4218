// Where a module's values come from: a checkpoint, a map of host tensors, or a class of your own.
//
// A provider hands out sources, which say where a value is without reading it. Sources stay valid
// after the provider is gone. The providers here are thread-safe.

#ifndef TIDEGATE_OFFLOAD_TENSOR_PROVIDER_H_
#define TIDEGATE_OFFLOAD_TENSOR_PROVIDER_H_

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/status/statusor.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/file_range.h"
#include "tidegate/offload/tensor_info.h"

namespace tidegate {

// A contiguous value, in a file or in host memory. Cheap to copy.
class TensorSource {
 public:
  explicit TensorSource(const TensorInfo& info)
      : dtype_(info.dtype), block_type_(info.block_type), shape_(info.shape), bytes_(info.data) {}
  explicit TensorSource(HostTensor value)
      : dtype_(value.dtype()), shape_(value.shape()), bytes_(std::move(value)) {}

  Dtype dtype() const { return dtype_; }
  // As in TensorInfo. Neither a module nor Read() takes such a source, but both take its AsBytes().
  std::string_view block_type() const { return block_type_; }
  const Shape& shape() const { return shape_; }
  // Null if the value is in memory.
  const FileRange* range() const { return std::get_if<FileRange>(&bytes_); }

  // For a block type, the blocks as a kU8 tensor whose last dimension counts bytes. Any other
  // source is returned as it is.
  TensorSource AsBytes() const;

  // Blocks while it reads a file, which must not have changed. Memory is shared, not copied.
  absl::StatusOr<HostTensor> Read() const;

 private:
  Dtype dtype_;
  std::string_view block_type_;
  Shape shape_;
  std::variant<FileRange, HostTensor> bytes_;
};

class TensorProvider {
 public:
  virtual ~TensorProvider() = default;

  // Returns nullopt if the provider has no tensor with this full name.
  virtual absl::StatusOr<std::optional<TensorSource>> Find(std::string_view name) const = 0;
};

class CheckpointProvider final : public TensorProvider {
 public:
  explicit CheckpointProvider(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {}

  absl::StatusOr<std::optional<TensorSource>> Find(std::string_view name) const override;

 private:
  Checkpoint checkpoint_;
};

using TensorMap = std::map<std::string, HostTensor, std::less<>>;

class MapProvider final : public TensorProvider {
 public:
  explicit MapProvider(TensorMap tensors) : tensors_(std::move(tensors)) {}

  absl::StatusOr<std::optional<TensorSource>> Find(std::string_view name) const override;

 private:
  TensorMap tensors_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_TENSOR_PROVIDER_H_
