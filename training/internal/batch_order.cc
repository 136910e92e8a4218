#include "tidegate/training/internal/batch_order.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace tidegate::internal {
namespace {

// The n-th output of SplitMix64 from the state `key`.
uint64_t Random(uint64_t key, uint64_t n) {
  uint64_t x = key + ((n + 1) * 0x9e3779b97f4a7c15);
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Returns one element of a random permutation of 0 to size - 1, without storing the permutation. A
// Feistel network permutes a range whose size is a power of four, and is applied again until the
// value is below `size` (cycle walking).
uint64_t Shuffled(uint64_t key, uint64_t place, uint64_t size) {
  constexpr int kRounds = 8;
  // Narrower halves do not mix well.
  const int half = std::max(4, (static_cast<int>(std::bit_width(size - 1)) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    uint64_t left = place >> half;
    uint64_t right = place & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (Random(key, (right * kRounds) + round) & mask));
    }
    place = (left << half) | right;
  } while (place >= size);
  return place;
}

Window Cropped(Window window, uint64_t key, const LoaderOptions& options) {
  const int spare = window.length - options.prefix_crop_min_remaining_tokens;
  const double draw = std::ldexp(static_cast<double>(Random(key, 0) >> 11), -53);
  if (spare <= 0 || draw >= options.prefix_crop_probability) return window;
  const int lost = 1 + static_cast<int>(Random(key, 1) % spare);
  return {.first = window.first + lost, .length = window.length - lost};
}

}  // namespace

BatchOrder::BatchOrder(const Dataset& dataset, const LoaderOptions& options)
    : dataset_(dataset),
      options_(options),
      batches_per_epoch_(static_cast<int64_t>((dataset.windows() - 1) / options.batch_size) + 1) {}

int64_t BatchOrder::EpochOf(int64_t batch) const {
  return options_.data_epoch_offset + (batch / batches_per_epoch_);
}

std::span<const Window> BatchOrder::RowsOf(int64_t batch) {
  const int64_t per_bucket =
      options_.order == DataOrder::kBucketed ? options_.bucket_multiplier : 1;
  const int64_t in_epoch = batch % batches_per_epoch_;
  const int64_t in_bucket = in_epoch % per_bucket;
  const uint64_t rows = options_.batch_size;
  if (first_batch_of_bucket_ != batch - in_bucket) {
    const uint64_t first = (in_epoch - in_bucket) * rows;
    MakeBucket(EpochOf(batch), first, std::min(per_bucket * rows, dataset_.windows() - first));
    first_batch_of_bucket_ = batch - in_bucket;
  }
  const std::span rest = std::span(bucket_).subspan(in_bucket * rows);
  return rest.first(std::min(rows, rest.size()));
}

void BatchOrder::MakeBucket(int64_t epoch, uint64_t first, uint64_t size) {
  const uint64_t shuffle_key = Random(Random(options_.seed, 0), epoch);
  const uint64_t crop_key = Random(Random(options_.seed, 1), epoch);
  bucket_.clear();
  for (uint64_t place = first; place < first + size; ++place) {
    const uint64_t index = options_.order == DataOrder::kBucketed
                               ? Shuffled(shuffle_key, place, dataset_.windows())
                               : place;
    bucket_.push_back(Cropped(dataset_.window(index), Random(crop_key, index), options_));
  }
  if (options_.order == DataOrder::kBucketed)
    std::ranges::stable_sort(bucket_, {}, &Window::length);
}

}  // namespace tidegate::internal
