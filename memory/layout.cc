#include "tidegate/memory/layout.h"

#include <algorithm>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"

namespace tidegate {
namespace {

std::string Text(const std::vector<int64_t>& values) {
  return absl::StrCat("[", absl::StrJoin(values, ", "), "]");
}

// Zero extents are left out of the product, so that even an empty layout's strides fit.
absl::Status CheckShape(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("shape ", Text(shape), " has a negative extent"));
    }
    if (__builtin_mul_overflow(count, std::max<int64_t>(extent, 1), &count)) {
      return absl::InvalidArgumentError(absl::StrCat("shape ", Text(shape), " overflows"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Layout> Layout::Contiguous(Shape shape, int64_t offset) {
  TG_RETURN_IF_ERROR(CheckShape(shape));
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = stride;
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return Strided(std::move(shape), std::move(strides), offset);
}

absl::StatusOr<Layout> Layout::Strided(Shape shape, std::vector<int64_t> strides, int64_t offset) {
  TG_RETURN_IF_ERROR(CheckShape(shape));
  const auto refuse = [&](const char* cause) {
    return absl::InvalidArgumentError(absl::StrCat(
        "shape ", Text(shape), " with strides ", Text(strides), " at offset ", offset, " ", cause));
  };
  if (strides.size() != shape.size()) return refuse("needs one stride for each axis");
  if (offset < 0) return refuse("has a negative offset");
  int64_t end = 0;
  if (__builtin_add_overflow(offset, 1, &end)) return refuse("overflows");
  for (size_t i = 0; i < shape.size(); ++i) {
    if (strides[i] < 0) return refuse("has a negative stride");
    int64_t reach = 0;
    if (__builtin_mul_overflow(std::max<int64_t>(shape[i] - 1, 0), strides[i], &reach) ||
        __builtin_add_overflow(end, reach, &end)) {
      return refuse("overflows");
    }
  }
  Layout layout;
  layout.shape_ = std::move(shape);
  layout.strides_ = std::move(strides);
  layout.offset_ = offset;
  return layout;
}

int64_t Layout::element_count() const {
  int64_t count = 1;
  for (const int64_t extent : shape_) count *= extent;
  return count;
}

int64_t Layout::end() const {
  if (element_count() == 0) return 0;
  int64_t end = offset_ + 1;
  for (size_t i = 0; i < shape_.size(); ++i) end += (shape_[i] - 1) * strides_[i];
  return end;
}

bool Layout::contiguous() const {
  if (element_count() == 0) return true;
  int64_t stride = 1;
  for (size_t i = shape_.size(); i-- > 0;) {
    if (shape_[i] != 1 && strides_[i] != stride) return false;
    stride *= shape_[i];
  }
  return true;
}

absl::Status Layout::CheckAxis(int axis) const {
  if (axis >= 0 && axis < rank()) return absl::OkStatus();
  return absl::OutOfRangeError(absl::StrCat("shape ", Text(shape_), " has no axis ", axis));
}

absl::StatusOr<Layout> Layout::Slice(int axis, int64_t begin, int64_t end, int64_t step) const {
  TG_RETURN_IF_ERROR(CheckAxis(axis));
  if (step < 1) {
    return absl::InvalidArgumentError(absl::StrCat("a slice's step is at least 1, not ", step));
  }
  if (begin < 0 || begin > end || end > shape_[axis]) {
    return absl::OutOfRangeError(absl::StrCat("slice [", begin, ", ", end, ") is not within axis ",
                                              axis, " of shape ", Text(shape_)));
  }
  // Only products that stay within this layout are formed, so none overflows.
  Layout slice = *this;
  slice.shape_[axis] = begin == end ? 0 : (end - begin - 1) / step + 1;
  if (slice.shape_[axis] > 0) slice.offset_ += begin * strides_[axis];
  if (slice.shape_[axis] > 1) slice.strides_[axis] *= step;
  return slice;
}

absl::StatusOr<Layout> Layout::Select(int axis, int64_t index) const {
  TG_RETURN_IF_ERROR(CheckAxis(axis));
  if (index < 0 || index >= shape_[axis]) {
    return absl::OutOfRangeError(
        absl::StrCat("index ", index, " is not within axis ", axis, " of shape ", Text(shape_)));
  }
  Layout part = *this;
  part.offset_ += index * strides_[axis];
  part.shape_.erase(part.shape_.begin() + axis);
  part.strides_.erase(part.strides_.begin() + axis);
  return part;
}

absl::StatusOr<Layout> Layout::Transpose(int axis, int other_axis) const {
  TG_RETURN_IF_ERROR(CheckAxis(axis));
  TG_RETURN_IF_ERROR(CheckAxis(other_axis));
  Layout swapped = *this;
  std::swap(swapped.shape_[axis], swapped.shape_[other_axis]);
  std::swap(swapped.strides_[axis], swapped.strides_[other_axis]);
  return swapped;
}

absl::StatusOr<Layout> Layout::Reshape(Shape shape) const {
  TG_ASSIGN_OR_RETURN(Layout reshaped, Contiguous(std::move(shape), offset_));
  if (reshaped.element_count() != element_count()) {
    return absl::InvalidArgumentError(absl::StrCat("cannot reshape ", Text(shape_), " to ",
                                                   Text(reshaped.shape_),
                                                   ": the numbers of elements differ"));
  }
  if (!contiguous()) {
    return absl::FailedPreconditionError(absl::StrCat("cannot reshape ", Text(shape_),
                                                      " with strides ", Text(strides_),
                                                      ". Make it contiguous first."));
  }
  return reshaped;
}

}  // namespace tidegate
