#include "tidegate/tests/emulated_gpu/operators/plan.h"

#include <c10/core/DefaultDtype.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

namespace tidegate::emulated_gpu {
namespace {

// A changing learning rate alone makes a new plan at every step, so the cache starts again here.
constexpr size_t kMostPlans = 50'000;

struct Cache {
  std::mutex mutex;
  std::unordered_map<std::string, std::shared_ptr<const Plan>> plans;
};

// The bytes of everything on which a plan depends.
class Key {
 public:
  explicit Key(const Call& call) {
    Add(&call.op.schema());
    Add(c10::get_default_dtype_as_scalartype());
    for (const c10::IValue& value : call.frame.values) AddValue(value);
    for (const Slot& slot : call.frame.slots)
      Add(slot.value, slot.element.value_or(0), slot.tensor);
    for (const Operand& operand : call.operands) {
      const Layout& layout = operand.layout;
      const bool number =
          operand.host.defined() && operand.host.unsafeGetTensorImpl()->is_wrapped_number();
      Add(layout.type, layout.conjugate, layout.negative, number, layout.sizes.size());
      for (size_t i = 0; i < layout.sizes.size(); ++i) Add(layout.sizes[i], layout.strides[i]);
    }
  }

  const std::string& bytes() const { return bytes_; }

 private:
  template <typename... Plain>
  void Add(Plain... values) {
    (bytes_.append(reinterpret_cast<const char*>(&values), sizeof(values)), ...);
  }

  void AddValue(const c10::IValue& value) {
    if (value.isInt()) {
      Add('i', value.toInt());
    } else if (value.isDouble()) {
      Add('d', value.toDouble());
    } else if (value.isBool()) {
      Add('b', value.toBool());
    } else if (value.isNone() || value.isTensor()) {
      Add('n');
    } else if (value.isList()) {
      Add('l', value.toListRef().size());
      for (const c10::IValue& element : value.toListRef()) AddValue(element);
    } else {
      bytes_ += c10::str('s', value, '\0');
    }
  }

  std::string bytes_;
};

bool DependsOnData(const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  for (const c10::Argument& result : schema.returns()) {
    if (!result.type()->isSubtypeOf(*c10::TensorType::get()) &&
        !result.type()->isSubtypeOf(*c10::ListType::ofTensors()))
      return true;
  }
  if (schema.name() == "aten::index") {
    // Only a mask, which is an element of the list of indices, makes its shape depend on data.
    return std::ranges::any_of(call.frame.slots, [&](const Slot& slot) {
      const at::ScalarType type = call.operands[slot.tensor].layout.type;
      return slot.element && (type == at::kBool || type == at::kByte);
    });
  }
  return call.op.hasTag(at::Tag::dynamic_output_shape) ||
         call.op.hasTag(at::Tag::data_dependent_output);
}

// LAPACK counts pivots from 1, and does not check them.
bool TakesPivots(const Call& call) {
  return std::ranges::any_of(call.op.schema().arguments(), [](const c10::Argument& argument) {
    return argument.name().ends_with("pivots");
  });
}

std::shared_ptr<const Plan> DryRun(const Call& call, bool ones) {
  const CpuScope scope;
  Tensors tensors;
  for (const Operand& operand : call.operands) {
    tensors.push_back(operand.host.defined() ? operand.host : operand.layout.Zeros());
    if (ones && !operand.host.defined()) tensors.back().fill_(1);
  }
  Frame results = call.Compute(tensors, /*seed=*/0);
  return std::make_shared<const Plan>(call, std::move(results), tensors);
}

}  // namespace

Plan::Plan(const Call& call, Frame results, const Tensors& tensors) : results(std::move(results)) {
  for (const at::Tensor& tensor : tensors) {
    Layout& layout = layouts.emplace_back(Layout::Of(tensor));
    if (layouts.size() <= call.operands.size()) continue;
    // The CPU's result may be a lazy or expanded view. The device's is a plain copy of it.
    layout.conjugate = layout.negative = false;
    if (!tensor.is_non_overlapping_and_dense())
      layout.strides = c10::contiguous_strides(layout.sizes);
  }
}

std::shared_ptr<const Plan> PlanAhead(const Call& call) {
  if (DependsOnData(call)) return nullptr;
  // It is never destroyed, since the autograd engine's threads outlive static objects.
  static Cache& cache = *std::make_unique<Cache>().release();
  const Key key(call);
  {
    const std::scoped_lock lock(cache.mutex);
    if (const auto found = cache.plans.find(key.bytes()); found != cache.plans.end())
      return found->second;
  }
  std::shared_ptr<const Plan> plan;
  try {
    plan = DryRun(call, /*ones=*/TakesPivots(call));
  } catch (const std::exception&) {
    // Zeros are good indices, and bad divisors and probabilities.
    plan = DryRun(call, /*ones=*/true);
  }
  const std::scoped_lock lock(cache.mutex);
  if (cache.plans.size() >= kMostPlans) cache.plans.clear();
  return cache.plans[key.bytes()] = plan;
}

}  // namespace tidegate::emulated_gpu
