// What part of a training step the calling thread is in, which decides its allocations' kind.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_PHASE_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_PHASE_H_

#include <c10/macros/Export.h>

#include <cstdint>

#include "tidegate/torch/total/buffer.h"

// Its own header would bring in all of autograd.
namespace torch::autograd {
TORCH_API int get_current_graph_task_id();  // NOLINT(readability-identifier-naming)
}

namespace tidegate::pytorch::total {

enum class Phase : uint8_t { kOutside, kModelCall, kOptimizerStep };

// Python sets it.
inline thread_local Phase phase = Phase::kOutside;

inline bool InBackwardPass() { return torch::autograd::get_current_graph_task_id() != -1; }

inline Kind KindOfNewBuffers() {
  if (phase == Phase::kModelCall || InBackwardPass()) return Kind::kActivations;
  return phase == Phase::kOptimizerStep ? Kind::kOptimizer : Kind::kOther;
}

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_PHASE_H_
