#include "tidegate/training/adamw.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/training/internal/thread_pool.h"
#include "tidegate/training/kernels/adamw_run.h"
#include "tidegate/training/kernels/image.h"

namespace tidegate {
namespace {

using internal::AdamWParameters;
using internal::SumSquaresParameters;

// A kernel, with the function that does a part of its work on the host.
template <typename Parameters, void (*kRun)(const Parameters&, uint64_t, uint64_t)>
class Pass {
 public:
  constexpr explicit Pass(const char* name)
      : kernel_{name, RunAlone, internal::kOptimizerKernelsImage} {}

  const Kernel& kernel() const { return kernel_; }

  static void Run(internal::ThreadPool& threads, const Parameters& parameters) {
    // A task is long enough to be worth waking a thread for, and short enough that all threads
    // finish together.
    constexpr uint64_t kTask = 4 * internal::kSumBlock;
    threads.ForEach((parameters.count + kTask - 1) / kTask, [&](size_t task) {
      kRun(parameters, task * kTask, std::min((task + 1) * kTask, parameters.count));
    });
  }

  // `items` gives the number of GPU threads that a tensor of so many elements can keep busy.
  absl::Status Submit(Backend& backend, StreamHandle stream,
                      const std::shared_ptr<internal::ThreadPool>& threads,
                      std::vector<Parameters> tensors, uint64_t (*items)(uint64_t)) const {
    std::erase_if(tensors, [](const Parameters& tensor) { return tensor.count == 0; });
    if (tensors.empty()) return absl::OkStatus();
    TG_ASSIGN_OR_RETURN(const DeviceInfo device, backend.DescribeDevice(stream.device));
    if (device.host_accessible) {
      // This is submitted as a host function, because a kernel's parameters are plain bytes and
      // could not keep the thread pool alive.
      return backend.RunOnHost(stream, [threads, tensors = std::move(tensors)] {
        for (const Parameters& tensor : tensors) Run(*threads, tensor);
      });
    }
    constexpr uint32_t kThreads = 128;
    constexpr uint64_t kMostBlocks = 4096;
    for (auto next = tensors.begin(); next != tensors.end();) {
      Batch batch = {};
      uint32_t blocks = 0;
      for (; next != tensors.end() && batch.count < Batch::kMost; ++next, ++batch.count) {
        blocks += std::min((items(next->count) + kThreads - 1) / kThreads, kMostBlocks);
        batch.tensors[batch.count] = *next;
        batch.ends[batch.count] = blocks * kThreads;
      }
      TG_RETURN_IF_ERROR(backend.Launch(stream, kernel_,
                                        {.blocks = blocks, .threads_per_block = kThreads},
                                        std::as_bytes(std::span(&batch, 1))));
    }
    return absl::OkStatus();
  }

 private:
  using Batch = internal::Batch<Parameters>;

  static void RunAlone(const void* bytes) {
    const auto& batch = *static_cast<const Batch*>(bytes);
    for (const Parameters& tensor : std::span(batch.tensors).first(batch.count))
      kRun(tensor, 0, tensor.count);
  }

  Kernel kernel_;
};

using UpdatePass = Pass<AdamWParameters, internal::RunAdamW>;
using SumPass = Pass<SumSquaresParameters, internal::RunSumSquares>;
constexpr UpdatePass kUpdate("tg_adamw");
constexpr SumPass kSum("tg_sum_squares");

AdamWParameters Prepare(const AdamWSlice& slice, const AdamWStep& step) {
  const internal::StandardRounding rounding;
  const auto steps = static_cast<double>(step.step);
  const auto weight = static_cast<float>(1 - step.beta1);
  return {
      .weights = slice.weights,
      .gradient = slice.gradient,
      .first_moment = slice.first_moment,
      .second_moment = slice.second_moment,
      .bf16_weights = slice.bf16_weights,
      .count = slice.count,
      .factors = {
          .clip = step.clip_factor,
          .decay = static_cast<float>(1 - step.learning_rate * step.weight_decay),
          .toward_gradient = weight < 0.5f ? weight : weight - 1,
          .beta2 = static_cast<float>(step.beta2),
          .one_minus_beta2 = static_cast<float>(1 - step.beta2),
          .correction = static_cast<float>(std::sqrt(1 - std::pow(step.beta2, steps))),
          .epsilon = static_cast<float>(step.epsilon),
          .step_size = static_cast<float>(step.learning_rate / (1 - std::pow(step.beta1, steps))),
      }};
}

// The comparison is written so that a NaN fails it.
absl::Status CheckRange(std::string_view name, double value, double least, double bound,
                        std::string_view range) {
  if (value >= least && value < bound) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the optimizer's ", name, " is ", value, ", but must be ", range));
}

}  // namespace

absl::Status CheckOptimizer(const OptimizerOptions& options) {
  if (!absl::EqualsIgnoreCase(options.name, "adamw")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "unknown optimizer ", internal::Quote(options.name), ": the only one is \"adamw\""));
  }
  using Float = std::numeric_limits<float>;
  constexpr std::string_view kFraction = "at least 0 and below 1";
  constexpr std::string_view kNotNegative = "at least 0, and finite in fp32";
  TG_RETURN_IF_ERROR(CheckRange("beta1", options.beta1, 0, 1, kFraction));
  TG_RETURN_IF_ERROR(CheckRange("beta2", options.beta2, 0, 1, kFraction));
  // With an epsilon of zero, a weight that has had no gradient yet would become 0 / 0.
  TG_RETURN_IF_ERROR(CheckRange("epsilon", options.epsilon, Float::denorm_min(), Float::max(),
                                "above 0 and finite in fp32"));
  TG_RETURN_IF_ERROR(
      CheckRange("weight_decay", options.weight_decay, 0, Float::max(), kNotNegative));
  return CheckRange("gradient_clip", options.gradient_clip, 0, Float::max(), kNotNegative);
}

float ClipFactor(double norm, double max_norm) {
  if (max_norm == 0) return 1;
  return static_cast<float>(std::min(max_norm / (norm + 1e-6), 1.0));
}

AdamW::AdamW(std::shared_ptr<internal::ThreadPool> threads) : threads_(std::move(threads)) {}

absl::StatusOr<AdamW> AdamW::Create(int threads) {
  TG_ASSIGN_OR_RETURN(auto pool, internal::ThreadPool::Create(threads));
  return AdamW(std::move(pool));
}

absl::Status AdamW::Load(Backend& backend, int device) const {
  TG_RETURN_IF_ERROR(backend.LoadKernel(device, kUpdate.kernel()));
  return backend.LoadKernel(device, kSum.kernel());
}

absl::Status AdamW::Update(Backend& backend, StreamHandle stream, const AdamWSlice& slice,
                           const AdamWStep& step) const {
  const AdamWUpdate update = {slice, step};
  return Update(backend, stream, std::span(&update, 1));
}

absl::Status AdamW::Update(Backend& backend, StreamHandle stream,
                           std::span<const AdamWUpdate> updates) const {
  std::vector<AdamWParameters> tensors;
  for (const auto& [slice, step] : updates) {
    if (step.step < 1) {
      return absl::InvalidArgumentError(
          absl::StrCat("AdamW's step is ", step.step, ", but steps count from 1"));
    }
    tensors.push_back(Prepare(slice, step));
  }
  return kUpdate.Submit(backend, stream, threads_, std::move(tensors),
                        [](uint64_t count) { return count; });
}

void AdamW::Update(const AdamWSlice& slice, const AdamWStep& step) const {
  UpdatePass::Run(*threads_, Prepare(slice, step));
}

size_t AdamW::PartialSums(size_t count) { return internal::CountPartialSums(count); }

absl::Status AdamW::SumSquares(Backend& backend, StreamHandle stream, std::span<const float> values,
                               double* partial_sums) const {
  return SumSquaresOfEach(backend, stream, {&values, 1}, partial_sums);
}

absl::Status AdamW::SumSquaresOfEach(
    Backend& backend, StreamHandle stream, std::span<const std::span<const float>> tensors,
    double* partial_sums) const {  // NOLINT(readability-non-const-parameter)
  std::vector<SumSquaresParameters> all;
  for (const std::span<const float> values : tensors) {
    all.push_back({values.data(), values.size(), partial_sums});
    partial_sums += PartialSums(values.size());
  }
  return kSum.Submit(backend, stream, threads_, std::move(all),
                     [](uint64_t count) { return PartialSums(count) / internal::kLanesPerThread; });
}

double AdamW::SumSquares(std::span<const float> values) const {
  std::vector<double> partial_sums(PartialSums(values.size()));
  SumPass::Run(*threads_, {values.data(), values.size(), partial_sums.data()});
  return std::accumulate(partial_sums.begin(), partial_sums.end(), 0.0);
}

}  // namespace tidegate
