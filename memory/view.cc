#include "tidegate/memory/view.h"

#include "tidegate/memory/internal/storage.h"

namespace tidegate::internal {

OpenUse& OpenUse::operator=(OpenUse&& other) noexcept {
  if (this == &other) return *this;
  Close();
  storage_ = std::move(other.storage_);
  use_ = other.use_;
  bytes_ = std::exchange(other.bytes_, {});
  return *this;
}

void OpenUse::Close() { CloseAt(Point()); }

void OpenUse::CloseAt(Point done) {
  if (storage_ == nullptr) return;
  storage_->Annotate(use_);
  Fence fence = done;
  // Now, not when the view opened: the work was submitted in between, maybe in a later epoch.
  if (use_.stream) fence.Add(storage_->sync().Mark(*use_.stream));
  End(fence);
}

absl::StatusOr<Point> OpenUse::CloseAndRecord() {
  if (storage_ == nullptr || !use_.stream) {
    Close();
    return Point();
  }
  storage_->Annotate(use_);
  absl::StatusOr<Point> point = storage_->sync().Record(*use_.stream);
  End(point.ok() ? *point : storage_->sync().Mark(*use_.stream));
  return point;
}

void OpenUse::End(const Fence& done) {
  bytes_ = {};
  std::exchange(storage_, nullptr)->End(use_, done);
}

}  // namespace tidegate::internal
