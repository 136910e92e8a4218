// Writes a checkpoint with GPT-2's names and shapes and pseudo-random weights, so that the demo and
// the benchmarks need no download. The bytes are the same every time. Thread-safe.

#ifndef TIDEGATE_TOOLS_CHECKPOINT_SYNTHETIC_CHECKPOINT_H_
#define TIDEGATE_TOOLS_CHECKPOINT_SYNTHETIC_CHECKPOINT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"

namespace tidegate::tools {

// The defaults give 351 MiB, of which a quarter holds any two layers.
struct TransformerShape {
  int layers = 12;
  int64_t width = 768;
  int64_t vocabulary = 8192;
  int64_t positions = 1024;
};

// Creates `folder` if need be, writes model.safetensors in it, and returns the tensors' size. It
// replaces only a file that it wrote itself, and only once the new one is whole.
absl::StatusOr<Bytes> WriteSyntheticCheckpoint(const std::string& folder,
                                               const TransformerShape& shape = {});

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_CHECKPOINT_SYNTHETIC_CHECKPOINT_H_
