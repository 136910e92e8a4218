#include "tidegate/training/internal/dataset.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstring>
#include <iterator>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "libdeflate.h"
#include "tidegate/base/status.h"

namespace tidegate::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kTokensPerRead = size_t{1} << 18;

size_t TokenSize(DataFormat format) {
  if (format == DataFormat::kText) return 1;
  return format == DataFormat::kUint16 ? 2 : 4;
}

// Returns the largest token. The loop has no exit, so that it is vectorised.
template <typename Token>
uint32_t Widen(const std::byte* bytes, std::span<int32_t> tokens) {
  Token largest = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    Token token = 0;
    std::memcpy(&token, bytes + (i * sizeof(Token)), sizeof(Token));
    largest = std::max(largest, token);
    tokens[i] = static_cast<int32_t>(token);
  }
  return largest;
}

// Finds where documents end, given the tokens in order.
class DocumentEnds {
 public:
  explicit DocumentEnds(const LoaderOptions& options)
      : end_token_(options.end_token.value_or(-1)), text_(options.format == DataFormat::kText) {}

  bool EndsWith(int32_t token) { return (text_ && EndsBlankLine(token)) || token == end_token_; }

 private:
  // Only the first of several blank lines counts, so that the others are not documents.
  bool EndsBlankLine(int32_t byte) {
    if (byte == '\n') {
      const bool ends = previous_line_had_text_ && !line_has_text_;
      previous_line_had_text_ = std::exchange(line_has_text_, false);
      return ends;
    }
    if (byte != ' ' && byte != '\t' && byte != '\r') line_has_text_ = true;
    return false;
  }

  const int64_t end_token_;
  const bool text_;
  bool line_has_text_ = false;
  bool previous_line_had_text_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const Dataset>> Dataset::Open(const LoaderOptions& options) {
  TG_ASSIGN_OR_RETURN(std::shared_ptr<File> file, File::Open(options.path));
  const uint64_t size = file->info().size.count();
  if (size == 0) return absl::InvalidArgumentError(options.path + ": the file has no tokens");
  if (size % TokenSize(options.format) != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(options.path, ": its ", size, " bytes are not a whole number of ",
                     TokenSize(options.format), "-byte tokens. Check the format."));
  }
  auto dataset = std::make_unique<Dataset>(Private{}, options, std::move(file));
  TG_RETURN_IF_ERROR(dataset->Scan());
  TG_RETURN_IF_ERROR(dataset->Map());
  return dataset;
}

Dataset::Dataset(Private, const LoaderOptions& options, std::shared_ptr<File> file)
    : options_(options),
      file_(std::move(file)),
      token_size_(TokenSize(options.format)),
      tokens_(file_->info().size.count() / token_size_) {}

Dataset::~Dataset() {
  if (mapping_ != nullptr) munmap(mapping_, tokens_ * token_size_);
}

// The scan reads the file rather than mapping it, so that a failing disk gives an error and not
// SIGBUS.
absl::Status Dataset::Scan() {
  const bool by_document = options_.order == DataOrder::kBucketed;
  std::vector<std::byte> bytes(std::min(tokens_, kTokensPerRead) * token_size_);
  std::vector<int32_t> decoded(bytes.size() / token_size_);
  uint32_t crc = 0;
  DocumentEnds ends(options_);
  uint64_t begin = 0;
  for (uint64_t first = 0; first < tokens_; first += kTokensPerRead) {
    const std::span tokens(decoded.data(), std::min(tokens_ - first, kTokensPerRead));
    const std::span piece(bytes.data(), tokens.size() * token_size_);
    TG_RETURN_IF_ERROR(file_->Read(first * token_size_, piece));
    TG_RETURN_IF_ERROR(Decode(piece.data(), first, tokens));
    crc = libdeflate_crc32(crc, piece.data(), piece.size());
    for (size_t i = 0; by_document && i < tokens.size(); ++i) {
      if (!ends.EndsWith(tokens[i])) continue;
      AddDocument(begin, first + i + 1);
      begin = first + i + 1;
    }
  }
  const uint64_t unused = by_document ? 0 : (tokens_ - 1) % options_.sequence_length;
  AddDocument(begin, tokens_ - unused);
  documents_.shrink_to_fit();
  fingerprint_ = std::rotl(tokens_ * token_size_, 32) ^ crc;

  if (std::cmp_greater_equal(windows_, options_.batch_size)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      options_.path, ": the data is too short for one batch: with sequence_length ",
      options_.sequence_length, ", its ", tokens_, " tokens make ", windows_, " of the ",
      options_.batch_size, " rows. Add data, or lower batch_size or sequence_length."));
}

absl::Status Dataset::Map() {
  void* mapping =
      mmap(nullptr, tokens_ * token_size_, PROT_READ, MAP_SHARED, file_->DescriptorFor(0, {}), 0);
  if (mapping == MAP_FAILED) {
    const int error = errno;
    return absl::UnavailableError(absl::StrCat(
        options_.path, ": cannot map the file: ", std::generic_category().message(error)));
  }
  mapping_ = static_cast<std::byte*>(mapping);
  // Turn off readahead, which would read far more than the window for each shuffled window that is
  // not cached.
  if (options_.order == DataOrder::kBucketed) madvise(mapping, tokens_ * token_size_, MADV_RANDOM);
  return absl::OkStatus();
}

void Dataset::AddDocument(uint64_t begin, uint64_t end) {
  if (end - begin < 2) return;
  documents_.push_back({.begin = begin, .end = end, .first_window = windows_});
  windows_ += ((end - begin - 2) / options_.sequence_length) + 1;
}

Window Dataset::window(uint64_t index) const {
  const Document& document =
      *std::prev(std::ranges::upper_bound(documents_, index, {}, &Document::first_window));
  const uint64_t longest = options_.sequence_length;
  const uint64_t first = document.begin + ((index - document.first_window) * longest);
  return {.first = first, .length = static_cast<int>(std::min(longest, document.end - 1 - first))};
}

absl::Status Dataset::Fill(std::span<const Window> rows, std::span<int32_t> inputs,
                           std::span<int32_t> labels) const {
  // Touching the mapping beyond the end of a file that has shrunk would raise SIGBUS.
  TG_RETURN_IF_ERROR(CheckUnchanged());
  std::ranges::fill(inputs, 0);
  std::ranges::fill(labels, -1);
  const size_t stride = inputs.size() / rows.size();
  size_t at = 0;
  for (const Window& row : rows) {
    const std::byte* bytes = mapping_ + (row.first * token_size_);
    TG_RETURN_IF_ERROR(Decode(bytes, row.first, inputs.subspan(at, row.length)));
    TG_RETURN_IF_ERROR(Decode(bytes + token_size_, row.first + 1, labels.subspan(at, row.length)));
    at += stride;
  }
  // The pages stay in the system's cache, but the process does not grow with the data it has seen.
  madvise(mapping_, tokens_ * token_size_, MADV_DONTNEED);
  return CheckUnchanged();
}

absl::Status Dataset::Decode(const std::byte* bytes, uint64_t first,
                             std::span<int32_t> tokens) const {
  auto* widen = Widen<uint8_t>;
  if (token_size_ == 2) widen = Widen<uint16_t>;
  if (token_size_ == 4) widen = Widen<uint32_t>;
  const auto beyond = [&](uint32_t token) {
    return std::cmp_greater_equal(token, options_.vocab_size);
  };
  if (!beyond(widen(bytes, tokens))) return absl::OkStatus();
  const auto token = std::ranges::find_if(tokens, beyond);
  const uint64_t offset = first + (token - tokens.begin());
  return absl::InvalidArgumentError(
      absl::StrCat(options_.path, ": token ", static_cast<uint32_t>(*token), " at offset ", offset,
                   " (byte ", offset * token_size_, ") is beyond the vocabulary of ",
                   options_.vocab_size, ". Check the format and the tokenizer."));
}

absl::Status Dataset::CheckUnchanged() const { return file_->Read(0, {}); }

}  // namespace tidegate::internal
