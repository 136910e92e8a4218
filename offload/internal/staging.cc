#include "tidegate/offload/internal/staging.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/file.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kPage = File::kDirectAlignment;
constexpr size_t kBuffers = 8;

}  // namespace

// The arena pads each buffer by up to a page to align it.
Staging::Staging(PinnedArena arena, Bytes limit)
    : arena_(std::move(arena)),
      limit_(limit),
      buffer_size_(std::max(RoundDown(limit / kBuffers, kPage), 2 * kPage) - kPage),
      most_(limit / (buffer_size_ + kPage)) {}

Staging::~Staging() {
  for (const Allocation& buffer : all_) arena_.Free(buffer, {}).IgnoreError();
}

Bytes Staging::allocated() const {
  const std::scoped_lock lock(mu_);
  return (buffer_size_ + kPage) * all_.size();
}

absl::StatusOr<std::byte*> Staging::Take() {
  std::unique_lock lock(mu_);
  if (free_.empty() && all_.size() < most_) {
    const auto allocate = [&]() -> absl::StatusOr<Allocation> {
      TG_RETURN_IF_ERROR(arena_.Reserve(buffer_size_ + kPage));
      return arena_.Allocate(buffer_size_, kPage, {.label = "file staging"});
    };
    const absl::StatusOr<Allocation> buffer = allocate();
    if (buffer.ok()) return all_.emplace_back(*buffer).data();
    if (all_.empty()) return buffer.status();
    most_ = all_.size();
  }
  if (all_.empty()) {
    return absl::ResourceExhaustedError(absl::StrCat("the pinned limit leaves ", limit_,
                                                     " to stage files in. Raise it to at least ",
                                                     4 * kPage, "."));
  }
  returned_.wait(lock, [this] { return !free_.empty(); });
  std::byte* const buffer = free_.back();
  free_.pop_back();
  return buffer;
}

void Staging::Put(std::byte* buffer) {
  const std::scoped_lock lock(mu_);
  free_.push_back(buffer);
  returned_.notify_one();
}

}  // namespace tidegate::internal
