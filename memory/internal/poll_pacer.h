// Decides when a pool asks the driver about the blocks that it has set aside. Thread-compatible.
//
// Asking late holds memory, and asking takes about seven calls. So it is due for each further 1% of
// the pool, but in the long run no more than once for every sixteen blocks.

#ifndef TIDEGATE_MEMORY_INTERNAL_POLL_PACER_H_
#define TIDEGATE_MEMORY_INTERNAL_POLL_PACER_H_

#include <algorithm>
#include <cstdint>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class PollPacer {
 public:
  void NoteSetAside(Bytes size) {
    unpolled_ += size;
    credit_ = std::min(credit_ + 1, kMostCredit);
    due_ = unpolled_ > step_ && CanAfford();
  }

  bool due() const { return due_; }

  // Whether to poll rather than grow. Without credit, it is once that could spare much.
  bool WorthTrying(Bytes aside, Bytes reserved) const {
    return aside > Bytes() && (CanAfford() || aside > reserved / 16);
  }

  void NotePoll(Bytes reserved) {
    if (CanAfford()) credit_ -= kBlocksPerPoll;
    unpolled_ = {};
    step_ = reserved / 100;
    due_ = false;
  }

 private:
  static constexpr uint32_t kBlocksPerPoll = 16;
  static constexpr uint32_t kMostCredit = 8 * kBlocksPerPoll;

  bool CanAfford() const { return credit_ >= kBlocksPerPoll; }

  bool due_ = false;
  uint32_t credit_ = kMostCredit;
  Bytes unpolled_;
  Bytes step_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POLL_PACER_H_
