// The TOML file that describes a training run. docs/training.md lists its keys.
//
// An older checkpoint lacks the keys that were added later, and resumes with their defaults. So a
// default must never change.

#ifndef TIDEGATE_TOOLS_TRAINING_CONFIG_H_
#define TIDEGATE_TOOLS_TRAINING_CONFIG_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/training/loader_options.h"
#include "tidegate/training/step_options.h"

namespace tidegate::tools {

struct Config {
  // "<file>:<line>" of a key such as "data.path", or only the file if it is not set there.
  std::string Where(std::string_view key) const;

  // --- [model]: a checkpoint, or all five sizes.

  std::string checkpoint;
  int64_t n_layer = 0;
  int64_t n_head = 0;
  int64_t n_embd = 0;
  int64_t n_positions = 0;
  int64_t vocab_size = 0;

  // --- [data]

  std::string data_path;
  DataFormat format = DataFormat::kUint16;
  int64_t sequence_length = 0;
  DataOrder order = DataOrder::kSequential;
  std::optional<int64_t> end_token;

  // --- [training]

  int64_t batch_size = 4;
  int64_t gradient_accumulation = 1;
  std::optional<int64_t> max_steps;
  int64_t epochs = 1;
  int64_t seed = 0;
  double learning_rate = 3e-4;
  int64_t warmup_steps = 0;
  int64_t lr_decay_steps = 0;
  double min_lr_ratio = 0.1;
  int64_t num_workers = 1;
  int64_t bucket_multiplier = 32;
  int64_t data_epoch_offset = 0;
  double prefix_crop_probability = 0;
  int64_t prefix_crop_min_remaining_tokens = 1;
  int64_t recurrent_steps = 1;
  std::optional<int64_t> recurrent_steps_start;
  int64_t recurrent_steps_ramp = 0;
  // Zero saves only when the run stops.
  int64_t checkpoint_every = 0;
  // The optimizer, the precision, cpu_threads, and all of [offload].
  StepOptions step;

  // --- For Where()

  std::string file;
  std::map<std::string, uint32_t, std::less<>> lines;
};

// Bad input is kInvalidArgument or kNotFound, naming the line, the key and the cause. Paths are
// made relative to `file`'s folder, and are not opened.
absl::StatusOr<Config> ReadConfig(const std::string& file);
absl::StatusOr<Config> ParseConfig(std::string_view bytes, const std::string& file);

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_CONFIG_H_
