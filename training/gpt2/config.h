// The shape of a GPT-2, and its form as a Hugging Face config.json. A plain value.

#ifndef TIDEGATE_TRAINING_GPT2_CONFIG_H_
#define TIDEGATE_TRAINING_GPT2_CONFIG_H_

#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tidegate {

// The names and defaults are Hugging Face's, which are those of GPT-2 124M.
struct Gpt2Config {
  // `path` is a config.json, or a folder that holds one. A setting that the model does not
  // implement is kInvalidArgument, by name. Dropout is ignored.
  static absl::StatusOr<Gpt2Config> Read(const std::string& path);
  // Replaces the file at `path` atomically.
  absl::Status Write(const std::string& path) const;

  // Returns kInvalidArgument, naming the setting, if one is out of range.
  absl::Status Check() const;

  // The width inside a block's MLP.
  int inner() const { return n_inner == 0 ? 4 * n_embd : n_inner; }

  friend bool operator==(const Gpt2Config&, const Gpt2Config&) = default;

  int n_layer = 12;
  int n_head = 12;
  int n_embd = 768;
  int n_positions = 1024;
  int vocab_size = 50257;
  // Zero means 4 * n_embd.
  int n_inner = 0;
  double layer_norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  // A JSON object of the settings that Read() had no use for, such as the end token. Write() passes
  // them on.
  std::string other_settings;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_GPT2_CONFIG_H_
