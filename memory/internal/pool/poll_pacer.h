// Decides when a pool asks the driver whether its pending blocks have become reusable.
// Thread-compatible.
//
// Polling late wastes memory, but each poll takes about seven driver calls. So a poll is due each
// time another 1% of the pool becomes pending, and a token bucket limits the long-run rate to one
// poll for every sixteen blocks.

#ifndef TIDEGATE_MEMORY_INTERNAL_POOL_POLL_PACER_H_
#define TIDEGATE_MEMORY_INTERNAL_POOL_POLL_PACER_H_

#include <algorithm>
#include <cstdint>

#include "tidegate/base/bytes.h"

namespace tidegate::internal {

class PollPacer {
 public:
  void NotePending(Bytes size) {
    unpolled_ += size;
    tokens_ = std::min(tokens_ + 1, kMostTokens);
    due_ = unpolled_ > step_ && CanAfford();
  }

  bool due() const { return due_; }

  // Whether to poll before growing. With the token bucket empty, that is worthwhile only if over
  // 1/16 of the pool is pending.
  bool WorthTrying(Bytes pending, Bytes reserved) const {
    return pending > Bytes() && (CanAfford() || pending > reserved / 16);
  }

  void NotePoll(Bytes reserved) {
    if (CanAfford()) tokens_ -= kBlocksPerPoll;
    unpolled_ = {};
    step_ = reserved / 100;
    due_ = false;
  }

 private:
  static constexpr uint32_t kBlocksPerPoll = 16;
  static constexpr uint32_t kMostTokens = 8 * kBlocksPerPoll;

  bool CanAfford() const { return tokens_ >= kBlocksPerPoll; }

  bool due_ = false;
  uint32_t tokens_ = kMostTokens;
  Bytes unpolled_;
  Bytes step_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_POOL_POLL_PACER_H_
