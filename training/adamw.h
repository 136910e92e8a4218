// AdamW with PyTorch's arithmetic, in one pass over memory, and the sums that clipping needs.
//
// The budget chooses where the optimizer runs, so every result has the same bits on a GPU and on
// the host, whatever its instruction set, threads and rounding mode. Only a NaN's bits may differ.
// An update reads 16 bytes a parameter and writes 12, or 14 with the bf16 copy.
//
// Thread-safe. Calls that need the host's threads take turns.

#ifndef TIDEGATE_TRAINING_ADAMW_H_
#define TIDEGATE_TRAINING_ADAMW_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/device/backend.h"
#include "tidegate/training/step_options.h"

namespace tidegate {

namespace internal {
class ThreadPool;
}

// Returns an error that names the first setting that is unknown or out of range.
absl::Status CheckOptimizer(const OptimizerOptions& options);

struct AdamWStep {
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  // Counts this parameter's updates, from 1.
  int64_t step = 1;
  // The gradient is multiplied by this factor as it is read.
  float clip_factor = 1;
};

// A contiguous range of one parameter's elements. The arrays may not overlap, and need only their
// type's alignment.
struct AdamWSlice {
  float* weights = nullptr;
  const float* gradient = nullptr;
  float* first_moment = nullptr;
  float* second_moment = nullptr;
  // Gets the new weights, rounded to nearest even. May be null.
  uint16_t* bf16_weights = nullptr;
  size_t count = 0;
};

struct AdamWUpdate {
  AdamWSlice slice;
  AdamWStep step;
};

// The factor of PyTorch's clip_grad_norm_: at most 1, and 1 if `max_norm` is 0.
// REQUIRES: `norm` is finite.
float ClipFactor(double norm, double max_norm);

// An AdamW is a handle whose copies share one thread pool. Submitted work stays valid after the
// last copy is gone.
class AdamW {
 public:
  // `threads` includes the caller. Zero means one for each core that the process may use.
  static absl::StatusOr<AdamW> Create(int threads);

  // Loads the kernels. Call it before the first step, because a kernel's first launch may wait for
  // the whole device.
  absl::Status Load(Backend& backend, int device) const;

  // Submits the update of a slice in device memory, which the caller keeps alive.
  // REQUIRES: CheckOptimizer() accepts the step's settings, here and below.
  absl::Status Update(Backend& backend, StreamHandle stream, const AdamWSlice& slice,
                      const AdamWStep& step) const;
  // The same for many slices, of which one launch takes dozens.
  absl::Status Update(Backend& backend, StreamHandle stream,
                      std::span<const AdamWUpdate> updates) const;
  // Updates a slice in host memory, and returns when done.
  void Update(const AdamWSlice& slice, const AdamWStep& step) const;

  // How many doubles SumSquares() writes for `count` values: about one for every 1024.
  static size_t PartialSums(size_t count);
  // Submits work that overwrites `partial_sums`. It and `values` are device memory. Cutting a
  // tensor at multiples of 128 KiB leaves its partial sums as they are; other cuts change them.
  absl::Status SumSquares(Backend& backend, StreamHandle stream, std::span<const float> values,
                          double* partial_sums) const;
  // The same for many tensors, whose partial sums follow each other. A GPU has one thread for every
  // 4,096 values, so only a large launch keeps its memory busy.
  absl::Status SumSquaresOfEach(Backend& backend, StreamHandle stream,
                                std::span<const std::span<const float>> tensors,
                                double* partial_sums) const;
  // Sums on the host, and returns when done. The result has the same bits as adding the partial
  // sums in order. It is finite if and only if all values are.
  double SumSquares(std::span<const float> values) const;

 private:
  explicit AdamW(std::shared_ptr<internal::ThreadPool> threads);

  std::shared_ptr<internal::ThreadPool> threads_;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_ADAMW_H_
