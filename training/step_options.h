// The settings of a StepBuilder, as plain values. Only the precision and the optimizer's settings
// change the results.

#ifndef TIDEGATE_TRAINING_STEP_OPTIONS_H_
#define TIDEGATE_TRAINING_STEP_OPTIONS_H_

#include <cstdint>
#include <string>

#include "tidegate/base/bytes.h"
#include "tidegate/offload/offload_options.h"

namespace tidegate {

// In bf16 the model gets bf16 weights, while master weights, gradients and moments stay fp32.
enum class Precision : uint8_t { kFp32, kBf16 };

enum class WeightPlacement : uint8_t {
  // Weights stay on the device if they fit, and are otherwise placed as by kHome. If the host's
  // memory cannot hold them either, the optimizer's state streams through the device from the spill
  // file.
  kAuto,
  // Trainable weights and their gradients are held on the device, and the optimizer runs there.
  kDevice,
  // Trainable weights live in the host's memory, where the gradients are sent and the optimizer
  // runs. Where the device is the host, home is the disk, and this is the same as kAuto.
  kHome,
};

enum class ActivationPlacement : uint8_t {
  // Activations are kept on the device if everything fits, recomputed if that makes everything fit,
  // and otherwise offloaded.
  kAuto,
  kKeep,
  // Only each stage's input is kept or offloaded.
  kRecompute,
  // Activations are moved off the device after the forward and back for the backward, as far as the
  // budget requires.
  kOffload,
};

struct OptimizerOptions {
  // "adamw", in any letter case.
  std::string name = "adamw";
  double beta1 = 0.9;
  double beta2 = 0.95;
  double epsilon = 1e-8;
  double weight_decay = 0.1;
  // The most that the global norm of the gradients may be. Zero does not clip.
  double gradient_clip = 1.0;
};

struct StepOptions {
  OptimizerOptions optimizer;
  Precision precision = Precision::kFp32;
  WeightPlacement weights = WeightPlacement::kAuto;
  ActivationPlacement activations = ActivationPlacement::kAuto;
  // The number of threads for an optimizer that runs on the host. Zero means one for each core.
  int threads = 0;
  // The optimizer's state moves and is updated in slices of at most this size.
  Bytes slice = 16_MiB;
  OffloadOptions offload;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_STEP_OPTIONS_H_
