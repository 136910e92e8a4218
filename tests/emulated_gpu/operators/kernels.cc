// The kernels that replace PyTorch's for the CUDA dispatch key, and their registration.

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "tidegate/tests/emulated_gpu/launcher.h"
#include "tidegate/tests/emulated_gpu/operators/call.h"
#include "tidegate/tests/emulated_gpu/operators/plan.h"
#include "tidegate/tests/emulated_gpu/operators/task_builder.h"

namespace tidegate::emulated_gpu {
namespace {

// The generator advances by this much for each operator. PyTorch wants a multiple of 4.
constexpr uint64_t kRandomIncrement = 4;

thread_local bool dropping_tasks = false;

// Whether CUDA's kernel also takes a CPU tensor with dimensions for this argument.
bool MayBeOnHost(const c10::FunctionSchema& schema, const Slot& slot) {
  const std::string& name = schema.arguments()[slot.value].name();
  return (name == "indices" && slot.element) || name.ends_with("_lengths");
}

// The one device of the tensors, or else of the `device` argument.
at::Device DeviceOf(const Call& call, const Stack& arguments, const Tensors& tensors) {
  std::optional<at::Device> device;
  for (const at::Tensor& tensor : tensors) {
    if (!device && tensor.is_cuda()) device = tensor.device();
  }
  for (const c10::IValue& argument : arguments) {
    if (!device && argument.isDevice()) device = argument.toDevice();
  }
  for (const Slot& slot : call.frame.slots) {
    const at::Tensor& tensor = tensors[slot.tensor];
    const bool by_value = tensor.is_cpu() && !call.operands[slot.tensor].written &&
                          (tensor.dim() == 0 || MayBeOnHost(call.op.schema(), slot));
    TORCH_CHECK(by_value || tensor.device() == device,
                "Expected all tensors to be on the same device, but ", call.op.schema().name(),
                " got ", device.value(), " and ", tensor.device());
  }
  return device.value();
}

at::PhiloxCudaState AdvanceGenerator(const c10::IValue& argument) {
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      argument.toOptional<at::Generator>(), at::cuda::detail::getDefaultCUDAGenerator());
  const std::scoped_lock lock(generator->mutex_);
  return generator->philox_cuda_state(kRandomIncrement);
}

// Declares the tensors, which are the call's operands and perhaps then its new results.
TaskBuilder Declare(const Call& call, const Tensors& tensors) {
  TaskBuilder builder(call.op.schema().name());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const bool is_new = i >= call.operands.size();
    if (!is_new && call.operands[i].host.defined()) {
      builder.AddHostTensor(call.operands[i].host);
    } else {
      builder.AddDeviceTensor(tensors[i], is_new || call.operands[i].written);
    }
  }
  return builder;
}

void Launch(Task task) {
  if (dropping_tasks) return;
  C10_CUDA_CHECK(
      TidegateEmulatedLauncher()->Launch(std::move(task), c10::cuda::getCurrentCUDAStream()));
}

// Resizes the operands that the plan resizes, and appends the new tensors.
void Allocate(const Call& call, const Plan& plan, at::Device device, Tensors& tensors) {
  for (size_t i = 0; i < plan.layouts.size(); ++i) {
    const Layout& layout = plan.layouts[i];
    if (i >= call.operands.size()) {
      tensors.emplace_back(
          at::detail::empty_strided_cuda(layout.sizes, layout.strides, layout.type, device));
    } else if (call.operands[i].written && layout.sizes != call.operands[i].layout.sizes) {
      tensors[i].resize_(layout.sizes);
      if (layout.Extent() == tensors[i].nbytes())
        tensors[i].as_strided_(layout.sizes, layout.strides);
    }
  }
}

// Copies into the device's tensors whatever the CPU's kernel left anywhere else.
void Deliver(const Call& call, const Tensors& computed, const Tensors& targets) {
  TORCH_CHECK(computed.size() == targets.size(), "the number of results depends on the data");
  for (size_t i = 0; i < targets.size(); ++i) {
    if (i < call.operands.size() && !call.operands[i].written) continue;
    TORCH_CHECK(computed[i].sizes() == targets[i].sizes(), "a result's shape depends on the data");
    if (computed[i].const_data_ptr() != targets[i].const_data_ptr()) targets[i].copy_(computed[i]);
  }
}

// The usual way: the host allocates the results and goes on.
void RunLater(const std::shared_ptr<const Call>& call, const Tensors& tensors,
              const std::optional<at::PhiloxCudaState>& random) {
  TaskBuilder builder = Declare(*call, tensors);
  if (random) builder.SeedFrom(*random);
  Launch(std::move(builder).Build([call](const Tensors& targets, uint64_t seed) {
    Tensors computed(targets.begin(), targets.begin() + call->operands.size());
    for (size_t i = 0; i < computed.size(); ++i) {
      // A view of its own, because the kernel may point its output at other memory.
      if (call->operands[i].written)
        computed[i] = Layout::Of(targets[i]).View(targets[i].data_ptr());
    }
    call->Compute(computed, seed);
    Deliver(*call, computed, targets);
  }));
}

// For an operator with no plan: computes into host memory, waits, allocates, and queues the copies.
Frame RunAndWait(const std::shared_ptr<const Call>& call, at::Device device, Tensors& tensors,
                 const std::optional<at::PhiloxCudaState>& random) {
  struct Outcome {
    Tensors computed;
    Frame results;
    std::exception_ptr error;
  };
  const auto outcome = std::make_shared<Outcome>();
  TaskBuilder builder = Declare(*call, tensors);
  if (random) builder.SeedFrom(*random);
  Launch(std::move(builder).Build([call, outcome](const Tensors& operands, uint64_t seed) {
    try {
      for (size_t i = 0; i < operands.size(); ++i) {
        outcome->computed.push_back(call->operands[i].written ? operands[i].clone() : operands[i]);
      }
      outcome->results = call->Compute(outcome->computed, seed);
    } catch (...) {
      outcome->error = std::current_exception();
    }
  }));
  c10::cuda::getCurrentCUDAStream().synchronize();
  if (outcome->error) std::rethrow_exception(outcome->error);
  Allocate(*call, Plan(*call, outcome->results, outcome->computed), device, tensors);
  // An operator that only returns a number, as equal() does, is over by now.
  if (!outcome->results.slots.empty() || call->op.schema().is_mutable()) {
    Launch(Declare(*call, tensors).Build([call, outcome](const Tensors& targets, uint64_t) {
      Deliver(*call, outcome->computed, targets);
    }));
  }
  return outcome->results;
}

void Emulate(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "The emulated GPU lacks ", op.operator_name(),
                              ", which has no CPU kernel");
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Tensors tensors;
  const auto call = std::make_shared<const Call>(op, arguments, tensors);
  const c10::cuda::CUDAGuard guard(DeviceOf(*call, arguments, tensors));

  std::shared_ptr<const Plan> plan;
  try {
    plan = PlanAhead(*call);
  } catch (const std::exception&) {
    // Either the arguments are bad or the dummy data was. The real data tells which.
    if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) throw;
  }
  std::optional<at::PhiloxCudaState> random;
  if (call->generator) random = AdvanceGenerator(arguments[*call->generator]);
  if (plan != nullptr) {
    Allocate(*call, *plan, guard.current_device(), tensors);
    RunLater(call, tensors, random);
  }
  const Frame results =
      plan != nullptr ? plan->results : RunAndWait(call, guard.current_device(), tensors, random);
  for (c10::IValue& result : PutTensors(results, tensors)) stack->push_back(std::move(result));
}

// The CPU's kernel for a _foreach_ operator only calls another operator on each tensor.
void LoopOverTensors(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// PyTorch's own code chooses the stream, orders the devices, stages through temporaries and tells
// the pinned allocator. Only its kernel for strided or converting copies is replaced.
at::Tensor& Copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  const auto task = [&] {
    TaskBuilder builder("aten::copy_");
    builder.AddDeviceTensor(to, /*written=*/true);
    builder.AddDeviceTensor(from, /*written=*/false);
    return std::move(builder).Build(
        [](const Tensors& tensors, uint64_t) { tensors[0].copy_(tensors[1]); });
  };
  Substitute substitute = {.label = "aten::copy_", .task = task};
  Substitute* outer = TidegateEmulatedLauncher()->Exchange(&substitute);
  const auto restore = c10::make_scope_exit([&] { TidegateEmulatedLauncher()->Exchange(outer); });
  return at::native::copy_(to, from, non_blocking);
}

}  // namespace

// The Python package emulated_gpu calls these through ctypes.
extern "C" {

// Replaces the CUDA kernel of an operator such as "aten::add.Tensor".
[[gnu::visibility("default")]] void TidegateEmulateOperator(const char* name) {
  // It is never destroyed, which would bring back the kernels that cannot run.
  static torch::Library& library =
      *std::make_unique<torch::Library>(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA,
                                        __FILE__, __LINE__)
           .release();
  // This keeps the dispatcher's warning about a replaced kernel quiet.
  const CpuScope scope;
  if (std::string_view(name) == "aten::copy_") {
    library.impl(name, TORCH_FN(Copy));
  } else if (std::string_view(name).starts_with("aten::_foreach_")) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<LoopOverTensors>());
  } else {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<Emulate>());
  }
}

// While this is set, the calling thread's operators queue nothing.
[[gnu::visibility("default")]] void TidegateDropOperators(bool drop) { dropping_tasks = drop; }

[[gnu::visibility("default")]] void TidegateStopOperators() { StopWork(); }

}  // extern "C"
}  // namespace tidegate::emulated_gpu
