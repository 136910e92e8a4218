// What the copies of a Parameter share. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_PARAMETER_STATE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_PARAMETER_STATE_H_

#include <memory>
#include <optional>
#include <string>

#include "tidegate/offload/parameter.h"
#include "tidegate/offload/plan.h"
#include "tidegate/offload/tensor_provider.h"

namespace tidegate::internal {

class Binding;

struct ParameterState {
  // REQUIRES: parameter.is_set().
  static ParameterState& Of(const Parameter& parameter) { return *parameter.state_; }

  Dtype dtype = Dtype::kF32;
  Shape shape;
  ParameterOptions options;
  bool is_buffer = false;
  // For error messages: the parameter's full name when it was last loaded, or else the name under
  // which it was registered.
  std::string name;
  // The source is kept only while it may be read again: for a lazy parameter, and as the home of an
  // offloaded one.
  std::optional<TensorSource> source;

  // --- Used until the parameter is offloaded

  Tensor tensor;
  // Whether `tensor` came from a source.
  bool loaded = false;

  // --- Used once the parameter is offloaded

  std::shared_ptr<Binding> binding;
  // Unset while the parameter has no value.
  std::optional<StorageId> storage;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_PARAMETER_STATE_H_
