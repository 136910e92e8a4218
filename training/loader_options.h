// The settings of a Loader. All but `num_workers` and `batches_ahead` decide what its batches are.

#ifndef TIDEGATE_TRAINING_LOADER_OPTIONS_H_
#define TIDEGATE_TRAINING_LOADER_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

namespace tidegate {

// Little-endian tokens with no header. Text has one token to a byte.
enum class DataFormat : uint8_t { kUint16, kUint32, kText };

enum class DataOrder : uint8_t {
  // Window n is tokens n * length to (n + 1) * length, both included, whatever the documents are.
  // What is left after the last whole window is not used.
  kSequential,
  // No window crosses the end of a document. They are shuffled for each epoch, and then sorted by
  // length within buckets, so that a batch needs little padding.
  kBucketed,
};

struct LoaderOptions {
  std::string path;
  DataFormat format = DataFormat::kUint16;
  DataOrder order = DataOrder::kSequential;
  // The maximum number of input tokens in one row of a batch.
  int sequence_length = 0;
  // Every token id must be below this.
  int64_t vocab_size = 0;
  // The last token of a document. In text a blank line ends one too.
  std::optional<int64_t> end_token;

  // The number of rows in a batch. The last batch of an epoch has those that are left.
  int batch_size = 1;
  // The number of batches in a bucket.
  int bucket_multiplier = 32;
  uint64_t seed = 0;
  // The first epoch's number, on which its order and its crops depend.
  int64_t data_epoch_offset = 0;
  // The probability that a window loses a random prefix, and the least number of inputs that it
  // then keeps.
  double prefix_crop_probability = 0;
  int prefix_crop_min_remaining_tokens = 1;

  // With no workers, Next() fills each batch itself.
  int num_workers = 1;
  // How many batches the workers keep ready.
  int batches_ahead = 8;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_LOADER_OPTIONS_H_
