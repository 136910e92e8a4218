// A mapped file of tokens, checked against the vocabulary and cut into windows.
//
// Thread-safe. Every error begins with the path.

#ifndef TIDEGATE_TRAINING_INTERNAL_DATASET_H_
#define TIDEGATE_TRAINING_INTERNAL_DATASET_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/io/file.h"
#include "tidegate/training/loader_options.h"

namespace tidegate::internal {

// The inputs are `length` tokens from `first`, and the labels are those one place later.
struct Window {
  uint64_t first = 0;
  int length = 0;
};

class Dataset {
  struct Private {};

 public:
  // REQUIRES: the options are in range.
  static absl::StatusOr<std::unique_ptr<const Dataset>> Open(const LoaderOptions& options);

  Dataset(Private, const LoaderOptions& options, std::shared_ptr<File> file);
  Dataset(const Dataset&) = delete;
  Dataset& operator=(const Dataset&) = delete;
  ~Dataset();

  uint64_t windows() const { return windows_; }
  Window window(uint64_t index) const;
  uint64_t fingerprint() const { return fingerprint_; }

  // Writes a padded row for each window. REQUIRES: the spans hold equal rows, each long enough.
  absl::Status Fill(std::span<const Window> rows, std::span<int32_t> inputs,
                    std::span<int32_t> labels) const;

 private:
  struct Document {
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t first_window = 0;
  };

  absl::Status Scan();
  absl::Status Map();
  void AddDocument(uint64_t begin, uint64_t end);
  // `first` is the index in the file of the first token in `bytes`.
  absl::Status Decode(const std::byte* bytes, uint64_t first, std::span<int32_t> tokens) const;
  absl::Status CheckUnchanged() const;

  const LoaderOptions options_;
  const std::shared_ptr<File> file_;
  const size_t token_size_;
  const uint64_t tokens_;
  std::byte* mapping_ = nullptr;
  // The documents that are long enough for at least one window.
  std::vector<Document> documents_;
  uint64_t windows_ = 0;
  uint64_t fingerprint_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_DATASET_H_
