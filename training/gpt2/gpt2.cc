#include "tidegate/training/gpt2/gpt2.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/training/gpt2/internal/layer.h"
#include "tidegate/training/gpt2/internal/ops.h"
#include "tidegate/training/token_batch.h"

namespace tidegate {
namespace {

using internal::gpt2::BumpAllocator;
using internal::gpt2::Context;
using internal::gpt2::Kernels;
using internal::gpt2::Layer;
using internal::gpt2::Work;
using Owner = ParameterInfo::Owner;

// Together with Gpt2Config's limits, this keeps every size far from overflow.
constexpr int64_t kMostTokens = int64_t{1} << 28;

absl::Status CheckBatchLimits(const Gpt2Config& config, const Gpt2Options& options) {
  if (options.max_length > config.n_positions) {
    return absl::InvalidArgumentError(
        absl::StrCat("a sequence of ", options.max_length,
                     " tokens is longer than the model's n_positions, ", config.n_positions));
  }
  if (options.max_rows < 1 || options.max_length < 1 ||
      int64_t{options.max_rows} * options.max_length > kMostTokens) {
    return absl::InvalidArgumentError(absl::StrCat("a micro-batch must have from 1 to ",
                                                   kMostTokens, " tokens, not ", options.max_rows,
                                                   " rows of ", options.max_length));
  }
  return absl::OkStatus();
}

absl::Status CheckBatch(const Context& context, const TokenBatch* batch) {
  if (!batch) return absl::InvalidArgumentError("a micro-batch's data must point to a TokenBatch");
  if (batch->rows < 1 || batch->length < 1 || std::cmp_greater(batch->rows, context.max_rows) ||
      std::cmp_greater(batch->length, context.max_length)) {
    return absl::InvalidArgumentError(
        absl::StrCat("a micro-batch has ", batch->rows, " rows of ", batch->length,
                     " tokens, but the model was created for 1 to ", context.max_rows,
                     " rows of 1 to ", context.max_length));
  }
  const int words = context.config.vocab_size;
  for (int at = 0; at < batch->rows * batch->length; ++at) {
    const bool bad_input = batch->inputs[at] < 0 || batch->inputs[at] >= words;
    if (bad_input || batch->labels[at] < -1 || batch->labels[at] >= words) {
      return absl::InvalidArgumentError(absl::StrCat(
          bad_input ? "input " : "label ", (bad_input ? batch->inputs : batch->labels)[at],
          " in row ", at / batch->length, " at position ", at % batch->length,
          " is beyond the vocabulary of ", words));
    }
  }
  return absl::OkStatus();
}

// For each of a stage's parameters, how many values are widened to fp32 before its kernels run.
// Embeddings are too large for that, so the kernels widen the rows that they need.
std::vector<size_t> WidenedCounts(const Context& context, const Stage& stage,
                                  std::span<const ParameterInfo> parameters) {
  std::vector<size_t> counts;
  for (const size_t index : stage.parameters) {
    const std::vector<int64_t>& shape = parameters[index].shape;
    const bool widened = context.bf16 && parameters[index].owner != Owner::kEmbedding;
    counts.push_back(
        widened ? std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies()) : 0);
  }
  return counts;
}

void Widen(Work& work, std::span<const size_t> counts) {
  for (size_t index = 0; index < counts.size(); ++index) {
    if (counts[index] == 0) continue;
    float* const room = work.scratch.Take(counts[index]);
    AsFp32InParallel(work, index, 0, counts[index], room);
    work.parameters[index].value = room;
  }
}

void Measure(const Context& context, std::span<const ParameterInfo> parameters, Layer& layer) {
  Work work{.context = context, .rows = context.max_rows, .length = context.max_length};
  for (const size_t count : WidenedCounts(context, layer.stage, parameters))
    work.scratch.Take(count);
  layer.kernels->measure(work);
  layer.stage.saved = work.saved.taken();
  layer.stage.scratch = work.scratch.taken();
  if (layer.kernels->forward) {
    layer.stage.output = Bytes(work.tokens() * context.width() * sizeof(float));
  }
}

// Which layer a stage runs. The embedding is layer 0, and each block has two.
size_t LayerOf(size_t stage, const Gpt2Config& config, int depth) {
  const size_t middle = 1 + 2 * (config.n_layer / 2);
  if (stage < middle) return stage;
  const size_t repeats = std::min<size_t>((stage - middle) / 2, depth - 1);
  return stage - 2 * repeats;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Gpt2>> Gpt2::Create(Runtime& runtime, const Gpt2Config& config,
                                                   const Gpt2Options& options) {
  TG_RETURN_IF_ERROR(config.Check());
  TG_RETURN_IF_ERROR(CheckBatchLimits(config, options));
  if (!runtime.device_info().host_accessible) {
    return absl::InvalidArgumentError(absl::StrCat("the GPT-2 model runs on the processor, not on ",
                                                   runtime.device_info().description,
                                                   ". Choose the device \"host\"."));
  }
  TG_ASSIGN_OR_RETURN(auto pool, internal::ThreadPool::Create(options.threads));
  auto context =
      std::make_shared<Context>(Context{.config = config,
                                        .bf16 = options.precision == Precision::kBf16,
                                        .max_rows = static_cast<size_t>(options.max_rows),
                                        .max_length = static_cast<size_t>(options.max_length),
                                        .threads = internal::gpt2::KernelThreads(std::move(pool))});
  return absl::WrapUnique(new Gpt2(runtime.backend(), std::move(context)));
}

Gpt2::Gpt2(Backend& backend, std::shared_ptr<const Context> context)
    : backend_(backend), context_(std::move(context)) {
  const int64_t width = config().n_embd;
  const auto add_layer = [&](const Kernels& kernels, std::string name) {
    layers_.push_back({.kernels = &kernels, .stage = {.name = std::move(name)}});
  };
  const auto add = [&](const std::string& name, std::vector<int64_t> shape, Owner owner) {
    layers_.back().stage.parameters.push_back(parameters_.size());
    parameters_.push_back(
        {.name = "transformer." + name, .shape = std::move(shape), .owner = owner});
  };
  const auto add_norm = [&](const std::string& name) {
    add(name + ".weight", {width}, Owner::kNorm);
    add(name + ".bias", {width}, Owner::kNorm);
  };
  const auto add_linear = [&](const std::string& name, int64_t inputs, int64_t outputs) {
    add(name + ".weight", {inputs, outputs}, Owner::kOther);
    add(name + ".bias", {outputs}, Owner::kOther);
  };

  add_layer(internal::gpt2::kEmbedding, "embedding");
  add("wte.weight", {config().vocab_size, width}, Owner::kEmbedding);
  add("wpe.weight", {config().n_positions, width}, Owner::kEmbedding);
  for (int index = 0; index < config().n_layer; ++index) {
    const std::string block = absl::StrCat("h.", index);
    add_layer(internal::gpt2::kAttention, block + ".attn");
    add_norm(block + ".ln_1");
    add_linear(block + ".attn.c_attn", width, 3 * width);
    add_linear(block + ".attn.c_proj", width, width);
    add_layer(internal::gpt2::kMlp, block + ".mlp");
    add_norm(block + ".ln_2");
    add_linear(block + ".mlp.c_fc", width, config().inner());
    add_linear(block + ".mlp.c_proj", config().inner(), width);
  }
  add_layer(internal::gpt2::kHead, "head");
  add_norm("ln_f");
  layers_.back().stage.parameters.push_back(0);

  for (Layer& layer : layers_) Measure(*context_, parameters_, layer);
}

Gpt2::~Gpt2() = default;

const Gpt2Config& Gpt2::config() const { return context_->config; }

void Gpt2::set_depth(int depth) { depth_ = std::max(depth, 1); }

std::vector<Stage> Gpt2::stages() const {
  std::vector<Stage> stages(layers_.size() + size_t{2} * (depth_ - 1));
  for (size_t index = 0; index < stages.size(); ++index) {
    stages[index] = layers_[LayerOf(index, config(), depth_)].stage;
  }
  return stages;
}

absl::Status Gpt2::Forward(const StageCall& call) { return Submit(call, /*backward=*/false); }

absl::Status Gpt2::Backward(const StageCall& call) { return Submit(call, /*backward=*/true); }

absl::Status Gpt2::Submit(const StageCall& call, bool backward) {
  const auto* batch = static_cast<const TokenBatch*>(call.batch);
  TG_RETURN_IF_ERROR(CheckBatch(*context_, batch));
  const Layer& layer = layers_[LayerOf(call.stage, config(), depth_)];
  const int tokens = batch->rows * batch->length;
  Work work{.context = *context_,
            .rows = static_cast<size_t>(batch->rows),
            .length = static_cast<size_t>(batch->length),
            .inputs = {batch->inputs, batch->inputs + tokens},
            .labels = {batch->labels, batch->labels + tokens},
            .parameters = {call.parameters.begin(), call.parameters.end()},
            .saved = BumpAllocator(call.saved),
            .scratch = BumpAllocator(call.scratch),
            .input = static_cast<const float*>(call.input),
            .output = static_cast<float*>(call.output),
            .output_gradient = static_cast<const float*>(call.output_gradient),
            .input_gradient = static_cast<float*>(call.input_gradient),
            .loss_sum = call.loss_sum,
            .loss_scale = call.loss_scale};
  return backend_.RunOnHost(
      call.stream.handle(),
      [context = context_, work = std::move(work),
       counts = WidenedCounts(*context_, layer.stage, parameters_),
       kernel = backward ? layer.kernels->backward : layer.kernels->forward]() mutable {
        Widen(work, counts);
        kernel(work);
      });
}

}  // namespace tidegate
