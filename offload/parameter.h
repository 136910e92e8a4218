// A module's weight or buffer: a dtype, a shape, and a value that may be on the device or at home.
//
// Work asks for the tensor each time, and so is the same whether or not the module is offloaded. A
// parameter is a handle. Registering copies of one in several places ties them to one storage.
// One thread at a time may use it; the tensors that it gives out are thread-safe as any others.

#ifndef TIDEGATE_OFFLOAD_PARAMETER_H_
#define TIDEGATE_OFFLOAD_PARAMETER_H_

#include <memory>

#include "absl/status/statusor.h"
#include "tidegate/memory/tensor.h"

namespace tidegate {

namespace internal {
struct ParameterState;
}  // namespace internal

struct ParameterOptions {
  // A provider need not have it.
  bool optional = false;
  // Where lazy loading is on, Load() only notes its source.
  bool lazy = false;
  // If not, it is frozen: only loading changes it.
  bool trainable = false;
};

class Parameter {
 public:
  // Unset: registering it does nothing, and it never has a value.
  Parameter() = default;
  // It has no value, and takes no memory, until it is loaded.
  Parameter(Dtype dtype, Shape shape, const ParameterOptions& options = {});
  // With `value`'s storage. An unset tensor gives an unset parameter.
  explicit Parameter(Tensor value, const ParameterOptions& options = {});

  bool is_set() const { return state_ != nullptr; }
  // Whether Get() has something to give.
  bool has_value() const;

  // REQUIRES: is_set().
  Dtype dtype() const;
  const Shape& shape() const;
  const ParameterOptions& options() const;
  void SetTrainable(bool trainable) const;

  // The value, which refuses writes: an eviction would undo them. If offloaded, this leases it:
  // it stays on the device, and counts against the budget, until the last tensor, blob and view
  // over it is gone. `stream` is the one that will use it first, but any may.
  absl::StatusOr<Tensor> Get(const Stream& stream) const;
  // The same for a buffer or a trainable parameter, to change it. Changes survive eviction.
  absl::StatusOr<Tensor> GetMutable(const Stream& stream) const;

  // Whether they are tied.
  friend bool operator==(const Parameter&, const Parameter&) = default;

 private:
  friend struct internal::ParameterState;

  std::shared_ptr<internal::ParameterState> state_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_PARAMETER_H_
