// The work of `tidegate stream`: moves a checkpoint through a runtime's budget, layer by layer,
// and checksums every tensor in device memory.
//
// It blocks until that is done, and expects to have the runtime's budget to itself.

#ifndef TIDEGATE_TOOLS_CHECKPOINT_STREAM_CHECKPOINT_H_
#define TIDEGATE_TOOLS_CHECKPOINT_STREAM_CHECKPOINT_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/verdict.h"
#include "tidegate/runtime/runtime.h"

namespace tidegate::tools {

struct StreamOptions {
  size_t passes = 1;
  // Called on the calling thread, with the bytes whose checksums have been submitted.
  std::function<void(Bytes done)> progress;
};

struct StreamResult {
  // In the order of Checkpoint::tensors(), from the last pass.
  std::vector<uint32_t> crcs;
  size_t layers = 0;
  // Layers that stay resident move only once.
  Bytes moved;
  absl::Duration time;
  // The smallest budget that holds one layer, and the smallest with which loads run beside compute.
  Bytes smallest_budget;
  Bytes overlap_budget;
  bool overlapped = false;
  bool bypassed_cache = false;
  Verdict verdict;
};

// A budget that is too small is kResourceExhausted, with the smallest that would do, before any
// tensor is read.
absl::StatusOr<StreamResult> StreamCheckpoint(Runtime& runtime, const Checkpoint& checkpoint,
                                              const StreamOptions& options = {});

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CHECKPOINT_STREAM_CHECKPOINT_H_
