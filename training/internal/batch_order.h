// Which windows make up each batch: a pure function of the options and the batch's index.
//
// Resuming depends on it, so the arithmetic is spelled out here and must never change; <random>'s
// distributions differ among standard libraries. It remembers one bucket. Thread-compatible.

#ifndef TIDEGATE_TRAINING_INTERNAL_BATCH_ORDER_H_
#define TIDEGATE_TRAINING_INTERNAL_BATCH_ORDER_H_

#include <cstdint>
#include <span>
#include <vector>

#include "tidegate/training/internal/dataset.h"
#include "tidegate/training/loader_options.h"

namespace tidegate::internal {

class BatchOrder {
 public:
  // `dataset` and `options` must outlive this object.
  BatchOrder(const Dataset& dataset, const LoaderOptions& options);

  int64_t batches_per_epoch() const { return batches_per_epoch_; }
  int64_t EpochOf(int64_t batch) const;
  // Returns the batch's windows, of which there is at least one. The span is valid until the next
  // call.
  std::span<const Window> RowsOf(int64_t batch);

 private:
  void MakeBucket(int64_t epoch, uint64_t first, uint64_t size);

  const Dataset& dataset_;
  const LoaderOptions& options_;
  const int64_t batches_per_epoch_;
  int64_t first_batch_of_bucket_ = -1;
  std::vector<Window> bucket_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_BATCH_ORDER_H_
