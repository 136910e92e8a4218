#include "tidegate/offload/module.h"

#include "tidegate/base/status.h"
#include "tidegate/offload/internal/module/binding.h"
#include "tidegate/offload/internal/module/module_access.h"
#include "tidegate/offload/internal/module/parameter_state.h"

namespace tidegate {

using internal::JoinNames;
using internal::ParameterState;

void Module::Adopt(std::string name, std::unique_ptr<Module> child) {
  child->name_ = std::move(name);
  child->parent_ = this;
  children_.push_back(std::move(child));
}

Parameter Module::AddParameter(std::string name, Parameter parameter) {
  if (!parameter.is_set()) return parameter;
  ParameterState::Of(parameter).name = name;
  return parameters_.emplace_back(std::move(name), std::move(parameter)).parameter;
}

Parameter Module::AddBuffer(std::string name, Parameter buffer) {
  if (!buffer.is_set()) return buffer;
  ParameterState::Of(buffer).name = name;
  ParameterState::Of(buffer).is_buffer = true;
  return buffers_.emplace_back(std::move(name), std::move(buffer)).parameter;
}

std::string Module::FullName() const {
  return parent_ == nullptr ? name_ : JoinNames(parent_->FullName(), name_);
}

void Module::ForEach(absl::FunctionRef<void(Module&)> visit) {
  visit(*this);
  for (const std::unique_ptr<Module>& child : children_) child->ForEach(visit);
}

void Module::ForEach(absl::FunctionRef<void(const Module&)> visit) const {
  visit(*this);
  for (const std::unique_ptr<Module>& child : children_) std::as_const(*child).ForEach(visit);
}

std::vector<NamedParameter> Module::Collect(std::vector<NamedParameter> Module::* list) const {
  std::vector<NamedParameter> all;
  ForEach([&](const Module& module) {
    for (const auto& [name, parameter] : module.*list)
      all.emplace_back(JoinNames(module.FullName(), name), parameter);
  });
  return all;
}

absl::StatusOr<std::optional<TensorSource>> Module::FindSource(const Parameter& /*parameter*/,
                                                               const std::string& full_name,
                                                               const TensorProvider& provider) {
  return provider.Find(full_name);
}

absl::StatusOr<Module::Call> Module::Enter(const Stream& stream) const {
  Call call;
  if (ends_pass_) call.pass_ = binding_->JoinPass();
  // A module whose children have their own units is not leased here. Its own parameters are leased
  // by Parameter::Get(), so that they take no room while the children run.
  if (unit_ && in_whole_unit_) {
    TG_ASSIGN_OR_RETURN(call.lease_, binding_->LeaseOn(*unit_, stream));
  }
  return call;
}

absl::Status Module::Prefetch() const {
  absl::Status status;
  ForEach([&](const Module& module) {
    if (module.unit_) status.Update(module.binding_->offloader().Prefetch(*module.unit_));
  });
  return status;
}

absl::Status Module::Capture(std::string_view name, const Tensor& tensor,
                             const Stream& stream) const {
  std::optional<HostTensor> value;
  for (const Module* module = this; module != nullptr; module = module->parent_) {
    for (const std::weak_ptr<internal::Captures>& context : module->captures_) {
      const std::shared_ptr<internal::Captures> captures = context.lock();
      if (captures == nullptr) continue;
      if (!value) {
        TG_ASSIGN_OR_RETURN(value, tensor.Value(stream));
      }
      captures->by_name[JoinNames(FullName(), name)].push_back(*value);
    }
  }
  return absl::OkStatus();
}

}  // namespace tidegate
