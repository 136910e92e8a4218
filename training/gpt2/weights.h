// Gives a Gpt2 its first weights, and saves its last, as a Hugging Face folder.
//
// The values pass through the builder a few MiB at a time, so a model may be larger than memory.
// The calls block, and count as uses of `builder`, which must have been created for `model`.

#ifndef TIDEGATE_TRAINING_GPT2_WEIGHTS_H_
#define TIDEGATE_TRAINING_GPT2_WEIGHTS_H_

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "tidegate/training/gpt2/gpt2.h"
#include "tidegate/training/step_builder.h"

namespace tidegate {

// GPT-2's scheme: normal weights, narrower where they add to the residual stream, zero biases and
// unit gains.
absl::Status InitializeGpt2(const Gpt2& model, StepBuilder& builder, uint64_t seed);

// `path` is whatever Checkpoint::Open() takes. Tensors may be F32, F16 or BF16, with or without the
// "transformer." prefix. Attention masks and a copy of the embedding as "lm_head.weight" are passed
// over. Before any value changes, kInvalidArgument names each tensor that is missing, misshapen or
// not part of this model.
absl::Status LoadGpt2(const Gpt2& model, StepBuilder& builder, const std::string& path);

// Replaces model.safetensors, in F32, and config.json, each atomically. It creates the folder if
// need be. The depth is not saved: other programs run the middle block once.
absl::Status SaveGpt2(const Gpt2& model, StepBuilder& builder, const std::string& folder);

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_GPT2_WEIGHTS_H_
