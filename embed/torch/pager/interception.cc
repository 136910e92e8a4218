#include "tidegate/torch/pager/interception.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pager/derived.h"
#include "tidegate/torch/pager/kernels.h"
#include "tidegate/torch/pager/partial.h"
#include "tidegate/torch/total/operators.h"
#include "tidegate/torch/total/pieces.h"
#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch {
namespace {

// These take only their operand's shape, type or identity, and do not say so in their schemas. The
// first calls cat.
constexpr std::array<std::string_view, 13> kLeaveElementsAlone = {
    "aten::stack",
    "aten::_unsafe_view",
    "aten::unsafe_split",
    "aten::unsafe_split_with_sizes",
    "aten::is_set_to",
    "aten::is_same_size",
    "aten::is_pinned",
    "aten::record_stream",
    "aten::_has_same_storage_numel",
    "aten::sparse_dim",
    "aten::dense_dim",
    "aten::_new_zeros_with_same_feature_meta",
    "aten::_fused_sdp_choice"};

constexpr std::array<std::string_view, 5> kElementByElement = {
    "aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_adam", "aten::_fused_sgd",
    "aten::_fused_adagrad"};

template <void (*kRun)(const Call&)>
void PageWeights(const Call& call) {
  // This comes first, since until then another thread may make an operand a paged one.
  const bool any_derived = DerivedStorages::any();
  if (any_derived) DerivedStorages::Get().ForgetShared(call);
  if (AnyPaged(call.arguments())) {
    kRun(call);
    return;
  }
  if (!any_derived) {
    call.RunKernel();
    return;
  }
  DerivedStorages::Get().Follow(call, [](const Call& same) { same.RunKernel(); });
}

// `kRun` is for a call with the weights of a model that has only a budget, and `kUnderTotal` for
// any call once the process has a total.
template <auto kRun, auto kUnderTotal = total::RunResident>
void Dispatch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const Call call = {op, keys, *stack};
  if (total::Total::any()) {
    if (total::Total::any_inherited()) CheckHomes(call.arguments());
    kUnderTotal(call, PageWeights<kRun>);
  } else {
    PageWeights<kRun>(call);
  }
}

template <auto kRun, auto kUnderTotal = total::RunResident>
c10::KernelFunction KernelFor() {
  return c10::KernelFunction::makeFromBoxedFunction<&Dispatch<kRun, kUnderTotal>>();
}

// _to_copy, which is behind every cast, has a BackendSelect kernel of PyTorch's that this replaces.
// Like that one, it adds the key of the device that is asked for.
void InterceptCast(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = Call{op, keys, *stack}.arguments();
  const c10::DispatchKey wanted = c10::computeDispatchKey(
      arguments[1].toOptional<c10::ScalarType>(), arguments[2].toOptional<c10::Layout>(),
      arguments[3].toOptional<c10::Device>());
  Dispatch<RunPaged>(op, keys | c10::DispatchKeySet(wanted), stack);
}

bool HasTensor(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), HasTensor);
}

// Whether it only makes a view, changes metadata, or calls other operators.
bool LeavesElementsAlone(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  const auto is_view = [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  };
  // The functional collectives call c10d's own.
  if (std::ranges::any_of(schema.returns(), is_view) || op.hasTag(at::Tag::inplace_view) ||
      name.starts_with("_c10d_functional"))
    return true;
  if (!name.starts_with("aten::")) return false;
  const bool composite = op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
                         !op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                         !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA);
  const bool factory = (name.ends_with("_like") || name.starts_with("aten::new_")) &&
                       !schema.is_mutable() && schema.overload_name().empty();
  return composite || factory ||
         std::ranges::find(kLeaveElementsAlone, name) != kLeaveElementsAlone.end();
}

std::optional<c10::KernelFunction> ChooseKernel(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  // An operator that has a kernel there already is a factory, which copies through copy_.
  if (op.hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) || schema.is_vararg() ||
      schema.is_varret() ||
      std::ranges::none_of(schema.arguments(), HasTensor, &c10::Argument::type))
    return std::nullopt;
  if (schema.overload_name().empty()) {
    if (name == "aten::cat") return KernelFor<RunConcatenation, total::RunResidentConcatenation>();
    if (name == "aten::copy_") return KernelFor<RunPaged, total::RunResidentCopy>();
    if (name == "aten::clone") return KernelFor<RunClone>();
    if (name == "aten::zeros_like") return KernelFor<RunZerosLike, total::RunAsItIs>();
    if (name == "aten::resize_" || name == "aten::resize_as_") return KernelFor<RunResize>();
    if (name == "aten::embedding" || name == "aten::index_select")
      return KernelFor<RunSelection, total::RunSelectionInPieces>();
    if (name == "aten::_grouped_mm" || name == "transformers::grouped_mm_fallback")
      return KernelFor<RunGroupedProduct, total::RunGroupsInPieces>();
  }
  if (name == "aten::index" && schema.overload_name() == "Tensor")
    return KernelFor<RunSelection, total::RunSelectionInPieces>();
  if (name == "aten::mm" || name == "aten::addmm")
    return KernelFor<RunProduct, total::RunProductInPieces>();
  if (LeavesElementsAlone(op)) return std::nullopt;
  if (name.starts_with("c10d::")) return KernelFor<RunCollective, total::RunResidentCollective>();
  const bool over_lists =
      schema.arguments().front().type()->kind() == c10::TypeKind::ListType &&
      std::ranges::any_of(kElementByElement, [&](auto prefix) { return name.starts_with(prefix); });
  return over_lists ? KernelFor<RunElementByElement, total::RunResidentByElement>()
                    : KernelFor<RunPaged>();
}

// The dispatcher calls it with its own lock held, so it cannot register anything itself.
class NewOperatorListener final : public c10::OpRegistrationListener {
 public:
  static inline std::atomic<bool> any = true;

  void onOperatorRegistered(const c10::OperatorHandle& /*op*/) override { any = true; }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}
};

class Silence final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace

void Intercept(const c10::OperatorName& name, c10::KernelFunction kernel) {
  // The dispatcher warns of a kernel that is replaced.
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard quietly(&silence);
  static Mutex mutex;
  const MutexLock lock(mutex);
  // Never destroyed, since another thread may be inside a kernel until the process ends.
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>;
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      name, c10::DispatchKey::BackendSelect, std::move(kernel), std::nullopt, nullptr,
      "registered by Tidegate's pager"));
}

void InterceptOperators() {
  if (!NewOperatorListener::any) return;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static Mutex mutex;
  const MutexLock lock(mutex);
  static const c10::RegistrationHandleRAII* listener = nullptr;
  if (listener == nullptr) {
    listener =
        new auto(dispatcher.addRegistrationListener(std::make_unique<NewOperatorListener>()));
    Intercept({"aten::_to_copy", ""}, c10::KernelFunction::makeFromBoxedFunction<InterceptCast>());
  }
  NewOperatorListener::any = false;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    std::optional<c10::KernelFunction> kernel = op ? ChooseKernel(*op) : std::nullopt;
    if (kernel) Intercept(name, *std::move(kernel));
  }
}

}  // namespace tidegate::pytorch
