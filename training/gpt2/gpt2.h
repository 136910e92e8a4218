// GPT-2 with tied embeddings and no dropout: the reference client of StepBuilder.
//
// Its kernels run on the processor, and take all their memory from the builder. For one kind of
// processor and one number of threads they always give the same bits. In bf16 they widen each
// weight as they use it and compute in fp32, so they need no bf16 instructions.
//
// MicroBatch::data must point to a TokenBatch. One thread at a time may use a model.

#ifndef TIDEGATE_TRAINING_GPT2_GPT2_H_
#define TIDEGATE_TRAINING_GPT2_GPT2_H_

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/training/gpt2/config.h"
#include "tidegate/training/step_options.h"
#include "tidegate/training/trainable_model.h"

namespace tidegate {

namespace internal::gpt2 {
struct Context;
struct Layer;
}  // namespace internal::gpt2

struct Gpt2Options {
  // It must be the same as StepOptions::precision.
  Precision precision = Precision::kFp32;
  // The largest number of rows in a micro-batch, and the largest length of a row.
  int max_rows = 1;
  int max_length = 1;
  // Zero means one for each core.
  int threads = 0;
};

class Gpt2 final : public TrainableModel {
 public:
  // `runtime` must outlive it. kInvalidArgument if the processor cannot reach the device's memory,
  // or if a setting is out of range.
  static absl::StatusOr<std::unique_ptr<Gpt2>> Create(Runtime& runtime, const Gpt2Config& config,
                                                      const Gpt2Options& options);

  Gpt2(const Gpt2&) = delete;
  Gpt2& operator=(const Gpt2&) = delete;
  ~Gpt2() override;

  const Gpt2Config& config() const;

  // How many times the middle block, number n_layer / 2, runs in each later step. It starts at one,
  // which is the least: a smaller number counts as one.
  void set_depth(int depth);
  int depth() const { return depth_; }

  // Named and shaped as in Hugging Face's GPT2LMHeadModel. The head has no weight of its own.
  std::span<const ParameterInfo> parameters() const override { return parameters_; }
  std::vector<Stage> stages() const override;

  // kInvalidArgument if the batch is larger than the options allow, or has a token beyond the
  // vocabulary.
  absl::Status Forward(const StageCall& call) override;
  absl::Status Backward(const StageCall& call) override;

 private:
  Gpt2(Backend& backend, std::shared_ptr<const internal::gpt2::Context> context);

  absl::Status Submit(const StageCall& call, bool backward);

  Backend& backend_;
  // Shared with the work that is queued.
  const std::shared_ptr<const internal::gpt2::Context> context_;
  std::vector<ParameterInfo> parameters_;
  // The layers in order. One that runs several times is listed once.
  std::vector<internal::gpt2::Layer> layers_;
  int depth_ = 1;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_GPT2_GPT2_H_
