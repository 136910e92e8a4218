#include "tidegate/tests/emulated_gpu/operators/frame.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace tidegate::emulated_gpu {
namespace {

// Lists are shared between copies of an IValue, so one is copied before it is changed.
void Put(Stack& values, const Stack& original, const Slot& slot, const at::Tensor& tensor) {
  c10::IValue& value = values[slot.value];
  if (!slot.element) {
    value = tensor;
    return;
  }
  if (value.isSameIdentity(original[slot.value])) value = value.toList().copy();
  value.toList().set(*slot.element, tensor);
}

at::Tensor Wrap(const Layout& layout, c10::DataPtr data) {
  // It is resizable because a kernel may resize its output.
  c10::Storage storage(c10::Storage::use_byte_size_t(), layout.Extent(), std::move(data),
                       c10::GetDefaultCPUAllocator(), /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(layout.type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(layout.sizes),
                                                      at::IntArrayRef(layout.strides));
  tensor._set_conj(layout.conjugate);
  tensor._set_neg(layout.negative);
  return tensor;
}

}  // namespace

Frame TakeTensors(Stack values, Tensors& tensors) {
  Frame frame = {.values = values};
  const auto take = [&](const c10::IValue& value, Slot slot) {
    if (!value.isTensor() || !value.toTensor().defined()) return;
    const at::Tensor& tensor = value.toTensor();
    slot.tensor = std::ranges::find_if(
                      tensors, [&](const at::Tensor& known) { return known.is_same(tensor); }) -
                  tensors.begin();
    if (slot.tensor == tensors.size()) tensors.push_back(tensor);
    frame.slots.push_back(slot);
    Put(frame.values, values, slot, at::Tensor());
  };
  for (size_t i = 0; i < values.size(); ++i) {
    take(values[i], {.value = i});
    if (!values[i].isList()) continue;
    const c10::ArrayRef<c10::IValue> list = values[i].toListRef();
    for (size_t j = 0; j < list.size(); ++j) take(list[j], {.value = i, .element = j});
  }
  return frame;
}

Stack PutTensors(const Frame& frame, const Tensors& tensors) {
  Stack values = frame.values;
  for (const Slot& slot : frame.slots) Put(values, frame.values, slot, tensors[slot.tensor]);
  return values;
}

Layout Layout::Of(const at::Tensor& tensor) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested(),
      "The emulated GPU has no sparse, quantized or nested tensors");
  return {.sizes = at::DimVector(tensor.sizes()),
          .strides = at::DimVector(tensor.strides()),
          .type = tensor.scalar_type(),
          .conjugate = tensor.is_conj(),
          .negative = tensor.is_neg()};
}

size_t Layout::Extent() const {
  return at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type));
}

at::Tensor Layout::View(void* bytes) const { return Wrap(*this, {bytes, at::kCPU}); }

at::Tensor Layout::Zeros() const {
  void* bytes = std::calloc(std::max<size_t>(Extent(), 1), 1);
  TORCH_CHECK(bytes != nullptr, "The host has no room for ", Extent(), " bytes");
  return Wrap(*this, {bytes, bytes, std::free, at::kCPU});
}

}  // namespace tidegate::emulated_gpu
