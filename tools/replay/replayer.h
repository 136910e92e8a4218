// The work of `tidegate replay`: runs a list of allocations through a pool of its own.
//
// It blocks until the list's streams are idle.

#ifndef TIDEGATE_TOOLS_REPLAY_REPLAYER_H_
#define TIDEGATE_TOOLS_REPLAY_REPLAYER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/replay/allocation_list.h"

namespace tidegate::tools {

struct ReplayOptions {
  Bytes budget = Bytes::Unlimited();
  size_t passes = 1;
  // Writes a pattern in every block, and checks it on each of the block's streams before the free.
  bool verify = false;
  // These two are as in RuntimeOptions.
  bool check = false;
  std::optional<Tracer> tracer;
  // Called on the calling thread, with the part of the work that is done, from 0 to 1.
  std::function<void(double done)> progress;
};

struct ReplayResult {
  Bytes peak_live;
  Bytes peak_reserved;
  // These two are for the last pass.
  absl::Duration time;
  uint64_t driver_calls = 0;
  // Whether the race checker was on.
  bool checked = false;
};

// A damaged pattern or a race is kDataLoss. A budget that is too small is kResourceExhausted, with
// the smallest that would do, which it finds by replaying the list at other budgets.
absl::StatusOr<ReplayResult> ReplayAllocations(const DeviceChoice& device,
                                               const AllocationList& list,
                                               const ReplayOptions& options = {});

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_REPLAY_REPLAYER_H_
