// Batches of next-token examples from a memory-mapped file, filled into pinned memory by workers.
//
// A batch depends only on the data, the options and its index, so the position is one number, and
// seeking costs nothing. Epoch follows epoch without end. Opening reads the file once, and keeps
// 24 bytes for each document. One thread at a time may use it.

#ifndef TIDEGATE_TRAINING_LOADER_H_
#define TIDEGATE_TRAINING_LOADER_H_

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/memory/view.h"
#include "tidegate/training/loader_options.h"
#include "tidegate/training/token_batch.h"

namespace tidegate {

// One batch and the memory that holds it. It may outlive its loader, and moving it does not move
// the tokens.
struct LoadedBatch {
  // The tokens, padded to the longest row. They point into `buffer`.
  TokenBatch tokens{};
  // The number of labels that are not padding. Each row has at least one.
  int64_t real_tokens = 0;
  int64_t epoch = 0;
  // CRC-32 of the inputs and labels.
  uint32_t checksum = 0;
  // The inputs and then the labels. Upload this one to copy asynchronously.
  HostBuffer buffer;
  // Keeps `tokens` readable.
  ReadView view;
};

class Loader {
 public:
  // kInvalidArgument names an option that is out of range or the offset of a token beyond the
  // vocabulary, or says that the data is too short for one batch.
  static absl::StatusOr<std::unique_ptr<Loader>> Open(const PinnedArena& arena,
                                                      const LoaderOptions& options);

  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;
  ~Loader();

  // After an error, such as for a file that has changed, the position is as it was.
  absl::StatusOr<LoadedBatch> Next();

  // The index of the batch that Next() gives, counted from 0 across epochs.
  int64_t position() const;
  absl::Status Seek(int64_t position);

  int64_t batches_per_epoch() const;
  // A hash of the file's bytes, which does not depend on its name or the options. Save it with the
  // position, to check on resuming that the data is the same.
  uint64_t fingerprint() const;

 private:
  struct State;

  explicit Loader(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace tidegate

#endif  // TIDEGATE_TRAINING_LOADER_H_
