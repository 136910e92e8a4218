#include "tidegate/offload/parameter.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/module/binding.h"
#include "tidegate/offload/internal/module/parameter_state.h"

namespace tidegate {
namespace {

using internal::ParameterState;
using internal::Quote;

absl::StatusOr<Tensor> TensorOf(const ParameterState* state, const Stream& stream,
                                LeaseAccess access) {
  if (state == nullptr) return absl::FailedPreconditionError("the parameter is unset");
  if (access == LeaseAccess::kWrite && !state->is_buffer && !state->options.trainable) {
    return absl::FailedPreconditionError(
        absl::StrCat(Quote(state->name), " is frozen. Make it trainable to change it."));
  }
  if (state->storage) return state->binding->Lend(*state, stream, access);
  if (state->tensor.is_set()) return state->tensor;
  return absl::FailedPreconditionError(absl::StrCat(Quote(state->name), " has no value. Call ",
                                                    state->source ? "LoadLazy()" : "Load()",
                                                    " first."));
}

}  // namespace

Parameter::Parameter(Dtype dtype, Shape shape, const ParameterOptions& options)
    : state_(std::make_shared<ParameterState>(
          ParameterState{.dtype = dtype, .shape = std::move(shape), .options = options})) {}

Parameter::Parameter(Tensor value, const ParameterOptions& options) {
  if (!value.is_set()) return;
  *this = Parameter(value.dtype(), value.shape(), options);
  state_->tensor = std::move(value);
}

bool Parameter::has_value() const {
  return is_set() && (state_->storage || state_->tensor.is_set());
}
Dtype Parameter::dtype() const { return state_->dtype; }
const Shape& Parameter::shape() const { return state_->shape; }
const ParameterOptions& Parameter::options() const { return state_->options; }
void Parameter::SetTrainable(bool trainable) const { state_->options.trainable = trainable; }

absl::StatusOr<Tensor> Parameter::Get(const Stream& stream) const {
  // The tensor is read-only even if the module is not offloaded. Otherwise code that wrote to it
  // would work at first, and lose its writes once the module was offloaded.
  TG_ASSIGN_OR_RETURN(const Tensor value, TensorOf(state_.get(), stream, LeaseAccess::kRead));
  return value.ReadOnly();
}

absl::StatusOr<Tensor> Parameter::GetMutable(const Stream& stream) const {
  return TensorOf(state_.get(), stream, LeaseAccess::kWrite);
}

}  // namespace tidegate
