// Saves all that a run needs to go on with the same bits, in one safetensors file, and restores it.
//
// Values pass a few MiB at a time, so the state may be larger than memory. The calls block.

#ifndef TIDEGATE_TOOLS_TRAINING_RUN_CHECKPOINT_H_
#define TIDEGATE_TOOLS_TRAINING_RUN_CHECKPOINT_H_

#include <string>

#include "absl/status/status.h"
#include "tidegate/tools/training/session.h"

namespace tidegate::tools {

// Replaces the file atomically. Before the first step it saves no weights, since the config gives
// those.
absl::Status SaveCheckpoint(const Session& session, const std::string& path);

// Returns kInvalidArgument if the file is damaged or too new, or if the session would not continue
// the same run: then it names each setting that differs. REQUIRES: the session was just opened.
absl::Status RestoreCheckpoint(Session& session, const std::string& path);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_RUN_CHECKPOINT_H_
