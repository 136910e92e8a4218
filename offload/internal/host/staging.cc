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

Staging::Staging(PinnedArena arena, Bytes limit, std::shared_ptr<Quota> quota)
    : arena_(std::move(arena)),
      limit_(limit),
      buffer_size_(std::clamp(RoundDown(limit / 8, kPage), kPage, kHugePage)),
      quota_(std::move(quota)) {}

Staging::~Staging() {
  if (all_.data() == nullptr) return;
  arena_.Free(all_, {}).IgnoreError();
  // The next staging would reserve a chunk of its own, and not reuse this one.
  arena_.Trim().IgnoreError();
}

Bytes Staging::allocated() const {
  const MutexLock lock(mu_);
  return all_.size();
}

absl::StatusOr<Allocation> Staging::Allocate() {
  const Budget budget = arena_.budget();
  const Bytes room = std::min(limit_, budget.limit() - budget.used());
  const Bytes size = std::max(RoundDown(room, buffer_size_), 2 * buffer_size_);
  if (size > limit_) {
    return absl::ResourceExhaustedError(absl::StrCat("the pinned limit leaves ", limit_,
                                                     " to stage files in. Raise it to at least ",
                                                     4 * kPage, "."));
  }
  // A chunk of its own starts on a page. Without room for one, the buffers may fit in another
  // chunk.
  if (size <= room) TG_RETURN_IF_ERROR(arena_.Reserve(size));
  return arena_.Allocate(size, PinnedArena::kAlignment, {.label = "file staging"});
}

void Staging::CutIntoBuffers(const Allocation& memory) {
  all_ = memory;
  charge_.emplace(quota_->ForceCharge(all_.size()));
  const Bytes first(-reinterpret_cast<uintptr_t>(all_.data()) % kPage.count());
  for (Bytes at = first; at + buffer_size_ <= all_.size(); at += buffer_size_)
    free_.push_back(all_.data() + at.count());
}

absl::StatusOr<std::byte*> Staging::Take() {
  MutexLock lock(mu_);
  while (free_.empty()) {
    if (all_.data() != nullptr || allocating_) {
      mu_.Wait(changed_);
      continue;
    }
    allocating_ = true;
    lock.Unlock();
    const absl::StatusOr<Allocation> memory = Allocate();
    lock.Lock();
    allocating_ = false;
    changed_.notify_all();
    TG_RETURN_IF_ERROR(memory.status());
    CutIntoBuffers(*memory);
  }
  std::byte* const buffer = free_.back();
  free_.pop_back();
  return buffer;
}

void Staging::Put(std::byte* buffer) {
  const MutexLock lock(mu_);
  free_.push_back(buffer);
  changed_.notify_one();
}

}  // namespace tidegate::internal
