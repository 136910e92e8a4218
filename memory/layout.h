// Where a tensor's elements lie in its storage: a shape, strides and an offset, all in elements.
//
// A layout that exists is valid: nothing in it is negative, and no index into it overflows. It is
// a value that takes two small heap allocations. Thread-compatible.

#ifndef TIDEGATE_MEMORY_LAYOUT_H_
#define TIDEGATE_MEMORY_LAYOUT_H_

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"

namespace tidegate {

// Extents, outermost first. A scalar has none.
using Shape = std::vector<int64_t>;

class Layout {
 public:
  // An empty layout, of shape [0].
  Layout() = default;

  // Makes a row-major layout with no gaps.
  static absl::StatusOr<Layout> Contiguous(Shape shape, int64_t offset = 0);
  static absl::StatusOr<Layout> Strided(Shape shape, std::vector<int64_t> strides,
                                        int64_t offset = 0);

  const Shape& shape() const { return shape_; }
  const std::vector<int64_t>& strides() const { return strides_; }
  int64_t offset() const { return offset_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t element_count() const;
  // One past the last element, counted from the start of the storage. Zero if there are none.
  int64_t end() const;
  bool contiguous() const;

  // Every `step`th index of `axis`, from `begin` up to `end`. kOutOfRange outside the shape.
  absl::StatusOr<Layout> Slice(int axis, int64_t begin, int64_t end, int64_t step = 1) const;
  // Keeps one index of `axis`, and removes that axis from the shape.
  absl::StatusOr<Layout> Select(int axis, int64_t index) const;
  absl::StatusOr<Layout> Transpose(int axis, int other_axis) const;
  // The same elements in the same order. kFailedPrecondition unless contiguous.
  absl::StatusOr<Layout> Reshape(Shape shape) const;

  friend bool operator==(const Layout&, const Layout&) = default;

 private:
  absl::Status CheckAxis(int axis) const;

  Shape shape_ = {0};
  std::vector<int64_t> strides_ = {1};
  int64_t offset_ = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_LAYOUT_H_
