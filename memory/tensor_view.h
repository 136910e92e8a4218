// The permission to submit work on a tensor: a view of its blob that points at its first element.
//
// See view.h for when to close one, and for threads.

#ifndef TIDEGATE_MEMORY_TENSOR_VIEW_H_
#define TIDEGATE_MEMORY_TENSOR_VIEW_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "tidegate/base/bytes.h"
#include "tidegate/memory/view.h"

namespace tidegate {

template <typename Byte>
class TensorView {
 public:
  TensorView() = default;

  // Points at the first element; the tensor's strides lead to the rest. Null once the view is
  // closed, and for an empty tensor.
  Byte* data() const { return view_.data() == nullptr ? nullptr : view_.data() + offset_.count(); }

  // Ends the use. Closing again does nothing.
  void Close() {
    view_.Close();
    write_ = nullptr;
  }

 private:
  friend class Tensor;

  TensorView(View<Byte> view, Bytes offset, std::shared_ptr<void> write = nullptr)
      : write_(std::move(write)), view_(std::move(view)), offset_(offset) {}

  // Dropping it tells the storage that a write has ended.
  std::shared_ptr<void> write_;
  View<Byte> view_;
  Bytes offset_;
};

using TensorReadView = TensorView<const std::byte>;
// A write view allows reading too.
using TensorWriteView = TensorView<std::byte>;

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_TENSOR_VIEW_H_
