#include "tidegate/embed/adapters/dlpack_tensor.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/embed/internal/boundary.h"

namespace tidegate::internal {

absl::StatusOr<Bytes> CompactSize(const DLTensor& view) {
  if (view.ndim < 0) {
    return absl::InvalidArgumentError(absl::StrCat("the tensor has ", view.ndim, " dimensions"));
  }
  TG_ASSIGN_OR_RETURN(const auto shape, SpanOf(view.shape, view.ndim, "the shape"));
  int64_t bits = int64_t{view.dtype.bits} * view.dtype.lanes;
  if (bits == 0) return absl::InvalidArgumentError("the tensor's type has no bits or no lanes");
  // An extent of 0 counts as 1 here, so that the strides of an empty tensor fit too.
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(bits, std::max<int64_t>(extent, 1), &bits)) {
      return absl::InvalidArgumentError(absl::StrCat("the shape [", absl::StrJoin(shape, ", "),
                                                     "] is ",
                                                     extent < 0 ? "negative" : "too large"));
    }
  }
  const bool empty = std::find(shape.begin(), shape.end(), 0) != shape.end();
  return Bytes(empty ? 0 : (static_cast<uint64_t>(bits) + 7) / 8);
}

DlpackTensor::DlpackTensor(std::shared_ptr<SyncManager> sync, const DLTensor& view, uint64_t flags)
    : sync_(std::move(sync)), layout_(size_t{2} * view.ndim), view_(view), flags_(flags) {
  view_.shape = layout_.data();
  view_.strides = layout_.data() + view.ndim;
  int64_t compact = 1;
  for (int32_t i = view.ndim - 1; i >= 0; --i) {
    view_.shape[i] = view.shape[i];
    view_.strides[i] = view.strides != nullptr ? view.strides[i] : compact;
    compact *= std::max<int64_t>(view.shape[i], 1);
  }
}

DlpackTensor::~DlpackTensor() {
  if (give_back_ != nullptr && process_.valid()) std::move(give_back_)(*sync_, uses_);
}

void DlpackTensor::NoteUse(const Stream& stream) {
  if (!process_.valid()) return;
  const Point use = sync_->Mark(stream);
  const MutexLock lock(mu_);
  uses_.Add(use);
}

}  // namespace tidegate::internal
