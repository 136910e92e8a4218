#include "tidegate/offload/internal/host/staging.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"

namespace tidegate::internal {
namespace {

constexpr Bytes kPage = File::kDirectAlignment;
// A disk is several times faster with memory that is physically in one piece.
constexpr Bytes kHugePage = 2_MiB;

}  // namespace

Staging::Staging(PinnedArena arena, Bytes limit)
    : arena_(std::move(arena)),
      limit_(limit),
      buffer_size_(std::clamp(RoundDown(limit / 8, kPage), kPage, kHugePage)) {}

Staging::~Staging() { arena_.Free(all_, {}).IgnoreError(); }

Bytes Staging::allocated() const {
  const std::scoped_lock lock(mu_);
  return all_.size();
}

absl::Status Staging::Allocate() {
  const Budget budget = arena_.budget();
  const Bytes room = std::min(limit_, budget.limit() - budget.used());
  const Bytes size = std::max(RoundDown(room, buffer_size_), 2 * buffer_size_);
  if (size > limit_) {
    return absl::ResourceExhaustedError(absl::StrCat("the pinned limit leaves ", limit_,
                                                     " to stage files in. Raise it to at least ",
                                                     4 * kPage, "."));
  }
  // In a chunk of its own it starts on a page. If there is no room for one, it may fit in another.
  if (size <= room) TG_RETURN_IF_ERROR(arena_.Reserve(size));
  TG_ASSIGN_OR_RETURN(all_,
                      arena_.Allocate(size, PinnedArena::kAlignment, {.label = "file staging"}));
  const Bytes first(-reinterpret_cast<uintptr_t>(all_.data()) % kPage.count());
  for (Bytes at = first; at + buffer_size_ <= size; at += buffer_size_)
    free_.push_back(all_.data() + at.count());
  return absl::OkStatus();
}

absl::StatusOr<std::byte*> Staging::Take() {
  std::unique_lock lock(mu_);
  if (all_.data() == nullptr) TG_RETURN_IF_ERROR(Allocate());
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
