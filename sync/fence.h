// A set of points, at most one for each stream: all the work that uses some memory.
//
// It is complete when all of its points are. It is ordered on a stream when that stream's future
// work follows all of them. Up to three points need no heap memory. Thread-compatible.

#ifndef TIDEGATE_SYNC_FENCE_H_
#define TIDEGATE_SYNC_FENCE_H_

#include <algorithm>
#include <cstddef>
#include <initializer_list>

#include "absl/container/inlined_vector.h"
#include "tidegate/sync/point.h"

namespace tidegate {

class Fence {
 public:
  Fence() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): a point is a fence of one.
  Fence(Point point) { Add(point); }
  Fence(std::initializer_list<Point> points) {
    for (const Point point : points) Add(point);
  }

  // Keeps the later of two points on one stream.
  void Add(Point point) {
    if (point == Point()) return;
    for (Point& existing : points_) {
      if (existing.stream() == point.stream()) {
        existing = std::max(existing, point);
        return;
      }
    }
    points_.push_back(point);
  }
  void Add(const Fence& other) {
    for (const Point point : other) Add(point);
  }

  void Clear() { points_.clear(); }

  template <typename Predicate>
  void RemoveIf(Predicate predicate) {
    points_.erase(std::remove_if(points_.begin(), points_.end(), predicate), points_.end());
  }

  bool empty() const { return points_.empty(); }
  size_t size() const { return points_.size(); }
  const Point* begin() const { return points_.data(); }
  const Point* end() const { return points_.data() + points_.size(); }

 private:
  absl::InlinedVector<Point, 3> points_;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_FENCE_H_
