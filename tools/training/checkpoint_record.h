// What a checkpoint says besides its tensors, and the JSON that holds it. docs/training.md has the
// format, which every later release must read: add fields, and never change one.

#ifndef TIDEGATE_TOOLS_TRAINING_CHECKPOINT_RECORD_H_
#define TIDEGATE_TOOLS_TRAINING_CHECKPOINT_RECORD_H_

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/tools/training/config_keys.h"

namespace tidegate::tools {

struct CheckpointRecord {
  // Raise it when an earlier release would resume a new checkpoint wrongly.
  static constexpr int64_t kFormatVersion = 1;

  // kInvalidArgument if it is malformed, or of a newer version. Unknown fields are passed over.
  static absl::StatusOr<CheckpointRecord> FromJson(std::string_view text);
  std::string ToJson() const;

  friend bool operator==(const CheckpointRecord&, const CheckpointRecord&) = default;

  int64_t steps = 0;
  int64_t batches = 0;
  // The step at which the learning rate's decay ends.
  int64_t decay_steps = 0;
  // Loader::fingerprint() in hexadecimal.
  std::string data_fingerprint;
  Settings settings;
  // StepBuilder::updates() of each trainable parameter.
  std::map<std::string, int64_t> updates;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_CHECKPOINT_RECORD_H_
