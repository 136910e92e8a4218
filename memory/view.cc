#include "tidegate/memory/view.h"

#include "tidegate/memory/internal/blob/buffer_state.h"

namespace tidegate::internal {

OpenUse& OpenUse::operator=(OpenUse&& other) noexcept {
  if (this == &other) return *this;
  Close();
  state_ = std::move(other.state_);
  use_ = other.use_;
  bytes_ = std::exchange(other.bytes_, {});
  return *this;
}

void OpenUse::Close() { CloseAt(Point()); }

void OpenUse::CloseAt(Point done) {
  if (state_ == nullptr) return;
  state_->Annotate(use_);
  Fence fence = done;
  // The stream is marked now and not when the view opened, because the work was submitted in
  // between, perhaps in a later epoch.
  if (use_.stream) fence.Add(state_->sync().Mark(*use_.stream));
  End(fence);
}

absl::StatusOr<Point> OpenUse::CloseAndRecord() {
  if (state_ == nullptr || !use_.stream) {
    Close();
    return Point();
  }
  state_->Annotate(use_);
  absl::StatusOr<Point> point = state_->sync().Record(*use_.stream);
  End(point.ok() ? *point : state_->sync().Mark(*use_.stream));
  return point;
}

void OpenUse::End(const Fence& done) {
  bytes_ = {};
  std::exchange(state_, nullptr)->End(use_, done);
}

}  // namespace tidegate::internal
