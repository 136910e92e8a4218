#include "tidegate/offload/internal/checkpoint/safetensors.h"

#include <algorithm>
#include <filesystem>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/checkpoint/foreign_file.h"
#include "tidegate/offload/internal/checkpoint/json_walk.h"

namespace tidegate::internal::safetensors {
namespace {

using internal::JsonValue;
using internal::Quote;
using Kind = JsonValue::Kind;

absl::Status CheckNewName(std::string_view name, size_t tensors_so_far) {
  if (tensors_so_far == kMaxTensors)
    return Invalid("more than the limit of ", kMaxTensors, " tensors");
  if (name.size() > kMaxNameLength) {
    return BadTensor(name, "its name is longer than the limit of ", kMaxNameLength, " bytes");
  }
  return absl::OkStatus();
}

// Collects a header's entries, checking each as it ends.
class HeaderReader {
 public:
  absl::Status Visit(const JsonValue& value) {
    if (value.path.empty()) {
      return value.kind == Kind::kObject ? absl::OkStatus() : Invalid("it is not a JSON object");
    }
    if (value.path[0] == "__metadata__") return absl::OkStatus();
    if (value.path.size() == 1) return BeginEntry(value);

    const std::string& field = value.path[1];
    if (field == "dtype") return ReadDtype(value);
    if (field == "shape") return ReadList(value, kMaxRank, entry_->shape);
    if (field == "data_offsets") return ReadList(value, 2, entry_->offsets);
    return absl::OkStatus();
  }

  // Returns the tensors, whose offsets still count from the end of the header.
  absl::StatusOr<std::vector<TensorInfo>> Finish() && {
    TG_RETURN_IF_ERROR(EndEntry());
    TG_RETURN_IF_ERROR(CheckNamesDiffer(tensors_));
    return std::move(tensors_);
  }

 private:
  using List = std::optional<std::vector<int64_t>>;
  struct Entry {
    std::string name;
    std::optional<Dtype> dtype;
    List shape;
    List offsets;
  };

  absl::Status BeginEntry(const JsonValue& value) {
    TG_RETURN_IF_ERROR(EndEntry());
    const std::string& name = value.path[0];
    TG_RETURN_IF_ERROR(CheckNewName(name, tensors_.size()));
    if (value.kind != Kind::kObject) return BadTensor(name, "its entry is not a JSON object");
    entry_ = std::make_unique<Entry>(Entry{.name = name});
    return absl::OkStatus();
  }

  absl::Status ReadDtype(const JsonValue& value) {
    if (entry_->dtype) return BadTensor(entry_->name, "dtype is given twice");
    if (value.kind != Kind::kString) return BadTensor(entry_->name, "dtype is not a string");
    entry_->dtype = DtypeFromName(value.string);
    if (!entry_->dtype) return BadTensor(entry_->name, "unknown dtype ", Quote(value.string));
    return absl::OkStatus();
  }

  // Called for an array itself, and then for each of its elements. It accepts `limit` elements.
  static absl::Status ReadList(const JsonValue& value, size_t limit, List& list) {
    const std::string& name = value.path[0];
    const std::string& field = value.path[1];
    const bool begins = value.path.size() == 2;
    if (value.kind != (begins ? Kind::kArray : Kind::kCount)) {
      return BadTensor(name, field, " is not a list of whole numbers from 0 to 2^63 - 1");
    }
    if (!list) {
      list.emplace();
      return absl::OkStatus();
    }
    if (begins) return BadTensor(name, field, " is given twice");
    if (list->size() == limit) return BadTensor(name, field, " has more than ", limit, " numbers");
    list->push_back(value.count);
    return absl::OkStatus();
  }

  absl::Status EndEntry() {
    if (!entry_) return absl::OkStatus();
    auto [name, dtype, shape, offsets] = std::move(*std::exchange(entry_, nullptr));
    if (!dtype) return BadTensor(name, "it has no dtype");
    if (!shape) return BadTensor(name, "it has no shape");
    if (!offsets || offsets->size() != 2) return BadTensor(name, "it has no pair of data_offsets");
    const int64_t begin = offsets->front();
    const int64_t end = offsets->back();
    if (end < begin) return BadTensor(name, "data_offsets [", begin, ", ", end, "] run backwards");

    const absl::StatusOr<Bytes> size = ContiguousSize(*dtype, *shape);
    if (!size.ok()) return BadTensor(name, size.status().message());
    if (*size != Bytes(end - begin)) {
      return BadTensor(name, "its dtype and shape take ", size->count(),
                       " bytes, but data_offsets [", begin, ", ", end, "] hold ", end - begin);
    }
    tensors_.push_back({.name = std::move(name),
                        .dtype = *dtype,
                        .shape = *std::move(shape),
                        .data = {.offset = static_cast<uint64_t>(begin), .length = *size}});
    return absl::OkStatus();
  }

  std::unique_ptr<Entry> entry_;
  std::vector<TensorInfo> tensors_;
};

bool StaysInFolder(std::string_view shard) {
  const std::filesystem::path path(shard);
  return !shard.empty() && !absl::StrContains(shard, '\0') && path.is_relative() &&
         std::ranges::none_of(path, [](const auto& part) { return part == ".."; });
}

}  // namespace

absl::StatusOr<Bytes> ParseHeaderLength(std::string_view start, Bytes file_size) {
  if (start.size() < kLengthSize.count() || file_size < kLengthSize) {
    TG_RETURN_IF_ERROR(internal::RefuseForeignFile(start, "safetensors"));
    return Truncated(file_size, "inside the header's length");
  }
  uint64_t length = 0;
  for (size_t i = kLengthSize.count(); i-- > 0;) {
    length = length << 8U | static_cast<uint8_t>(start[i]);
  }
  const std::string_view json =
      absl::StripLeadingAsciiWhitespace(start.substr(kLengthSize.count()));
  if (!json.empty() && json.front() != '{') {
    TG_RETURN_IF_ERROR(internal::RefuseForeignFile(start, "safetensors"));
    return Invalid(
        "not a safetensors file: no JSON header begins at byte 8. The file starts with \"",
        absl::CHexEscape(start.substr(0, 32)), "\".");
  }
  if (Bytes(length) > kMaxHeaderSize) {
    return Invalid("byte 0 gives a header of ", length, " bytes, above the limit of ",
                   kMaxHeaderSize.count(), ". The file is damaged, or not safetensors.");
  }
  if (Bytes(length) > file_size - kLengthSize) {
    return Truncated(file_size, "inside a header of ", length, " bytes");
  }
  return Bytes(length);
}

absl::StatusOr<std::vector<TensorInfo>> ParseHeader(std::string_view header, Bytes file_size) {
  HeaderReader reader;
  const auto visit = [&](const JsonValue& value) { return reader.Visit(value); };
  TG_RETURN_IF_ERROR(WithContext(internal::WalkJson(header, visit), "header"));
  absl::StatusOr<std::vector<TensorInfo>> tensors = std::move(reader).Finish();
  if (!tensors.ok()) return WithContext(tensors.status(), "header");

  TG_RETURN_IF_ERROR(
      PlaceTensors(*tensors, kLengthSize + Bytes(header.size()), /*alignment=*/1_B, file_size));
  return tensors;
}

absl::StatusOr<Index> ParseIndex(std::string_view text) {
  Index index;
  bool has_map = false;
  absl::Status status = internal::WalkJson(text, [&](const JsonValue& value) {
    if (value.path.empty() || value.path[0] != "weight_map") return absl::OkStatus();
    if (value.path.size() == 1) {
      if (std::exchange(has_map, true)) return Invalid("weight_map is given twice");
      return value.kind == Kind::kObject ? absl::OkStatus()
                                         : Invalid("weight_map is not an object");
    }
    const std::string& name = value.path[1];
    TG_RETURN_IF_ERROR(CheckNewName(name, index.size()));
    if (value.kind != Kind::kString) return BadTensor(name, "its shard is not a file name");
    if (value.string.size() > kMaxNameLength || !StaysInFolder(value.string)) {
      return BadTensor(name, "its shard ", Quote(value.string),
                       " is not a file inside the index's folder");
    }
    const auto [entry, added] =
        index.emplace(name, std::filesystem::path(value.string).lexically_normal().string());
    if (!added) {
      return BadTensor(name, "it is listed twice, in ", Quote(entry->second), " and ",
                       Quote(value.string));
    }
    return absl::OkStatus();
  });
  if (!status.ok()) {
    TG_RETURN_IF_ERROR(internal::RefuseForeignFile(text, "safetensors"));
    return status;
  }
  if (!has_map) {
    return Invalid(
        "this JSON has no weight_map, so it is not a shard index. Name the model's "
        "folder, its .safetensors file or its .safetensors.index.json.");
  }
  if (index.empty()) return Invalid("weight_map lists no tensors");
  return index;
}

}  // namespace tidegate::internal::safetensors
