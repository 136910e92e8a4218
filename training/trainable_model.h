// A model as StepBuilder sees it: a chain of stages, each with a forward and a backward.
//
// The builder owns all memory, and lends it for one call at a time. The calls are made on the
// thread that runs the step. They submit work to the stream that they are given, and do not wait
// for it.

#ifndef TIDEGATE_TRAINING_TRAINABLE_MODEL_H_
#define TIDEGATE_TRAINING_TRAINABLE_MODEL_H_

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/sync/stream.h"
#include "tidegate/training/parameter.h"

namespace tidegate {

// One call of one unit. A unit that is called several times in a pass has a stage for each call.
// Sizes are those of the largest batch.
struct Stage {
  friend auto operator<=>(const Stage&, const Stage&) = default;

  std::string name;
  // Indices into TrainableModel::parameters().
  std::vector<size_t> parameters;
  // The next stage's input. Its gradient has the same size.
  Bytes output;
  // What Forward() leaves for Backward(), besides the input.
  Bytes saved;
  // Working memory for Forward() and Backward(). Its contents do not last from one call to the
  // next.
  Bytes scratch;
};

// Device memory for one call, each piece aligned to 256 bytes. A piece of no size is null.
struct StageCall {
  struct Parameter {
    // In the builder's precision. A buffer is always fp32, and is the only kind that may be
    // changed.
    void* value = nullptr;
    // Backward() adds to it. Null in Forward(), and unless the parameter is trainable.
    float* gradient = nullptr;
  };

  size_t stage = 0;
  Stream stream;
  // The MicroBatch::data that was given to Step().
  const void* batch = nullptr;
  // As in Stage::parameters. The span is valid only during the call.
  std::span<const Parameter> parameters;
  // Null in the first stage.
  const void* input = nullptr;
  void* saved = nullptr;
  void* scratch = nullptr;

  // --- Forward()

  void* output = nullptr;
  // True if this Forward() repeats an earlier one. It must then give the same bits, and change no
  // buffer.
  bool recomputing = false;

  // --- Backward()

  const void* output_gradient = nullptr;
  // Backward() overwrites this. It is null if no earlier stage has anything to train.
  void* input_gradient = nullptr;

  // --- The last stage's Backward()

  // Gets the sum of the loss over the batch. Gradients are those of that sum times `loss_scale`.
  double* loss_sum = nullptr;
  float loss_scale = 1;
};

class TrainableModel {
 public:
  virtual ~TrainableModel() = default;

  // The result must be the same on every call.
  virtual std::span<const ParameterInfo> parameters() const = 0;
  // The builder calls this at each step, so a model's depth can change.
  virtual std::vector<Stage> stages() const = 0;

  // The last stage has only Backward(), which also computes the loss. So its logits need never be
  // whole, and nothing is computed twice.
  virtual absl::Status Forward(const StageCall& call) = 0;
  virtual absl::Status Backward(const StageCall& call) = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_TRAINABLE_MODEL_H_
