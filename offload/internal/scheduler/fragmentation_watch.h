// Decides when it pays to lay a model's residents out again, side by side.
//
// A new plan leaves the residents where they are, which can split the streaming area into pieces
// that fit nothing. The pool then maps memory again in every pass, or evicts residents. Laying them
// out afresh costs one load of each, so it is done once that much has been wasted, and at most once
// for each plan. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_FRAGMENTATION_WATCH_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_FRAGMENTATION_WATCH_H_

#include <optional>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class FragmentationWatch {
 public:
  FragmentationWatch() = default;

  // For a new plan whose residents take this much, and may be scattered.
  void Start(Bytes resident_bytes) { *this = FragmentationWatch(resident_bytes); }
  // They are side by side, so laying them out again would gain nothing.
  void Stop() { *this = FragmentationWatch(); }

  void NoteEvictedResident(Bytes size) { wasted_ += size; }
  // `mapped` is all that the pool has ever mapped. A plan's first pass may map for good reasons,
  // and so may others: it is unset if that cannot be told apart.
  void EndPass(std::optional<Bytes> mapped) {
    if (mapped && mapped_) wasted_ += *mapped - *mapped_;
    mapped_ = mapped;
  }

  bool ShouldCompact() const { return cost_ > Bytes() && wasted_ > cost_; }

 private:
  explicit FragmentationWatch(Bytes cost) : cost_(cost) {}

  Bytes cost_;
  Bytes wasted_;
  std::optional<Bytes> mapped_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_FRAGMENTATION_WATCH_H_
