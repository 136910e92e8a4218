// A module's weight or buffer: a dtype, a shape, and a value that may be on the device or at home.
//
// A module calls Get() for each use, so its code is the same whether or not it is offloaded. A
// parameter is a handle: registering copies of one in several places ties them to one storage. One
// thread at a time may use a parameter. The tensors that it gives out are thread-safe, like any
// other tensor.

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
  // Loading succeeds even if the provider lacks this parameter.
  bool optional = false;
  // In a module where lazy loading is on, Load() only remembers the source, for LoadLazy().
  bool lazy = false;
  // If false, the parameter is frozen: only loading changes it.
  bool trainable = false;
};

class Parameter {
 public:
  // Unset: registering it does nothing, and it never has a value.
  Parameter() = default;
  // The parameter has no value, and takes no memory, until it is loaded.
  Parameter(Dtype dtype, Shape shape, const ParameterOptions& options = {});
  // The parameter shares `value`'s memory. An unset tensor gives an unset parameter.
  explicit Parameter(Tensor value, const ParameterOptions& options = {});

  bool is_set() const { return state_ != nullptr; }
  // Whether Get() has something to give.
  bool has_value() const;

  // REQUIRES: is_set().
  Dtype dtype() const;
  const Shape& shape() const;
  const ParameterOptions& options() const;
  void SetTrainable(bool trainable) const;

  // Returns the value as a read-only tensor, since an eviction would undo any write. If the
  // parameter is offloaded, this leases it: it stays on the device, and counts against the budget,
  // until the last tensor, blob and view over it is gone. `stream` is the stream that will use the
  // value first, but any stream may use it.
  absl::StatusOr<Tensor> Get(const Stream& stream) const;
  // The same for a buffer or a trainable parameter, to change it. Changes survive eviction.
  absl::StatusOr<Tensor> GetMutable(const Stream& stream) const;

  // Two parameters are equal if they are tied.
  friend bool operator==(const Parameter&, const Parameter&) = default;

 private:
  friend struct internal::ParameterState;

  std::shared_ptr<internal::ParameterState> state_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_PARAMETER_H_
