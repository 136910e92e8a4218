#include "tidegate/tests/emulated_gpu/operators/call.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace tidegate::emulated_gpu {
namespace {

class IgnoreWarnings final : public c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
} ignore_warnings;

bool IsWritten(const c10::FunctionSchema& schema, const Stack& arguments, size_t index) {
  const c10::Argument& argument = schema.arguments()[index];
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) return true;
  // Batch norm updates its running statistics, and its schema does not say so.
  if (!argument.name().starts_with("running_")) return false;
  if (schema.name() == "aten::batch_norm_update_stats") return true;
  return schema.name() == "aten::native_batch_norm" &&
         arguments[*schema.argumentIndexWithName("training")].toBool();
}

bool TakesGenerator(const c10::Argument& argument) {
  c10::TypePtr type = argument.type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::GeneratorType;
}

// Rewrites the arguments where the CPU's kernel lacks a form that CUDA's has, or is far too slow in
// it. Returns the type to which the result must then be converted.
std::optional<at::ScalarType> AdaptToCpu(const c10::FunctionSchema& schema, Stack& stack) {
  if (!schema.overload_name().empty()) return std::nullopt;
  const std::string_view name = schema.name();
  if (name == "aten::mm" || name == "aten::addmm" || name == "aten::bmm" ||
      name == "aten::baddbmm") {
    // A GPU also accumulates these in float32.
    const at::ScalarType type = stack[0].toTensor().scalar_type();
    const auto differs = [&](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().scalar_type() != type;
    };
    if ((type != at::kHalf && type != at::kBFloat16) || std::ranges::any_of(stack, differs))
      return std::nullopt;
    for (c10::IValue& value : stack) {
      if (value.isTensor()) value = value.toTensor().to(at::kFloat);
    }
    return type;
  }
  if (name == "aten::_softmax" || name == "aten::_log_softmax") {
    // (self, dim, half_to_float)
    if (std::exchange(stack[2], false).toBool()) stack[0] = stack[0].toTensor().to(at::kFloat);
  } else if (name == "aten::_softmax_backward_data" || name == "aten::_log_softmax_backward_data") {
    // (grad_output, output, dim, input_dtype)
    return std::exchange(stack[3], stack[0].toTensor().scalar_type()).toScalarType();
  }
  return std::nullopt;
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, Stack arguments, Tensors& tensors)
    : op(op), frame(TakeTensors(std::move(arguments), tensors)) {
  const c10::FunctionSchema& schema = op.schema();
  for (const at::Tensor& tensor : tensors) {
    Operand& operand = operands.emplace_back(Operand{.layout = Layout::Of(tensor)});
    if (!tensor.is_cpu()) continue;
    const CpuScope scope;
    operand.host = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
      operand.host.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  for (const Slot& slot : frame.slots) {
    operands[slot.tensor].written |= IsWritten(schema, frame.values, slot.value);
  }
  for (size_t i = 0; i < frame.values.size(); ++i) {
    if (frame.values[i].isDevice()) frame.values[i] = at::Device(at::kCPU);
    if (TakesGenerator(schema.arguments()[i])) {
      generator = i;
      frame.values[i] = c10::IValue();
    }
  }
}

Frame Call::Compute(Tensors& tensors, uint64_t seed) const {
  Stack stack = PutTensors(frame, tensors);
  if (generator) stack[*generator] = at::detail::createCPUGenerator(seed);
  const std::optional<at::ScalarType> type = AdaptToCpu(op.schema(), stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (type) stack[0] = stack[0].toTensor().to(*type);
  return TakeTensors(std::move(stack), tensors);
}

CpuScope::CpuScope()
    : keys_(c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
            c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
                c10::python_ks),
      warnings_(&ignore_warnings) {}

}  // namespace tidegate::emulated_gpu
