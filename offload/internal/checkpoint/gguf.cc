#include "tidegate/offload/internal/checkpoint/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/internal/checkpoint/foreign_file.h"
#include "tidegate/offload/internal/checkpoint/gguf_types.h"
#include "tidegate/offload/internal/checkpoint/json_walk.h"
#include "tidegate/offload/internal/checkpoint/tensor_list.h"

namespace tidegate::internal::gguf {
namespace {

constexpr uint64_t kLargestNumber = std::numeric_limits<int64_t>::max();
constexpr uint64_t kLargestAlignment = uint64_t{1} << 31U;
// The specification's limit.
constexpr size_t kMaxKeyLength = 65'535;

struct ValueType {
  enum class Kind : uint8_t { kUnsigned, kSigned, kOther, kString, kArray };

  Kind kind;
  // For a string or an array, the size of an empty one.
  uint64_t size;
};
using Kind = ValueType::Kind;

// By their numbers in the file: the integers of 8, 16 and 32 bits, float32, bool, string, array,
// the integers of 64 bits, and float64.
constexpr auto kValueTypes = std::to_array<ValueType>({
    {Kind::kUnsigned, 1},
    {Kind::kSigned, 1},
    {Kind::kUnsigned, 2},
    {Kind::kSigned, 2},
    {Kind::kUnsigned, 4},
    {Kind::kSigned, 4},
    {Kind::kOther, 4},
    {Kind::kOther, 1},
    {Kind::kString, 8},
    {Kind::kArray, 12},
    {Kind::kUnsigned, 8},
    {Kind::kSigned, 8},
    {Kind::kOther, 8},
});

// Reads a header from front to back, through a window. What is skipped need not be read.
class Cursor {
 public:
  Cursor(ReadBytes read, Bytes file_size) : read_(read), file_size_(file_size) {}

  uint64_t position() const { return position_; }

  // Checks that this many items of this size can follow.
  absl::Status Expect(uint64_t count, uint64_t size) const {
    if (count > (kMaxHeaderSize.count() - position_) / size) {
      return Invalid("before byte ", position_, ", a length of ", count,
                     " takes the header above the limit of ", kMaxHeaderSize.count(),
                     " bytes. The file is probably damaged.");
    }
    if (position_ + (count * size) > file_size_.count())
      return Truncated(file_size_, "inside the header");
    return absl::OkStatus();
  }

  absl::Status Skip(uint64_t count, uint64_t size) {
    TG_RETURN_IF_ERROR(Expect(count, size));
    position_ += count * size;
    return absl::OkStatus();
  }

  // The result is valid until the next call.
  absl::StatusOr<std::string_view> Take(uint64_t size) {
    constexpr Bytes kWindow = 256_KiB;
    const uint64_t start = position_;
    TG_RETURN_IF_ERROR(Skip(size, 1));
    if (position_ > window_start_ + window_.size()) {
      TG_ASSIGN_OR_RETURN(window_, read_(start, std::max(Bytes(size), kWindow)));
      window_start_ = start;
    }
    return std::string_view(window_).substr(start - window_start_, size);
  }

  // A little-endian number of up to 8 bytes.
  absl::StatusOr<uint64_t> Number(uint64_t size) {
    TG_ASSIGN_OR_RETURN(const std::string_view bytes, Take(size));
    uint64_t number = 0;
    for (size_t i = bytes.size(); i-- > 0;) number = number << 8U | static_cast<uint8_t>(bytes[i]);
    return number;
  }

  absl::StatusOr<std::string> Name(size_t limit) {
    TG_ASSIGN_OR_RETURN(const uint64_t length, Number(8));
    if (length > limit) {
      return Invalid("at byte ", position_, ", a name of ", length,
                     " bytes is longer than the limit of ", limit);
    }
    TG_ASSIGN_OR_RETURN(const std::string_view name, Take(length));
    return std::string(name);
  }

 private:
  const ReadBytes read_;
  const Bytes file_size_;
  uint64_t position_ = 0;
  uint64_t window_start_ = 0;
  std::string window_;
};

absl::Status CheckMagic(ReadBytes read) {
  TG_ASSIGN_OR_RETURN(const std::string start, read(0, 64_B));
  if (!start.empty() && kMagic.starts_with(start.substr(0, kMagic.size()))) return absl::OkStatus();
  TG_RETURN_IF_ERROR(RefuseForeignFile(start, "GGUF"));
  return Invalid("not a GGUF file: it starts with \"", absl::CHexEscape(start.substr(0, 32)),
                 "\".");
}

absl::Status CheckVersion(uint64_t version) {
  if (version == 2 || version == 3) return absl::OkStatus();
  // Nothing else in a file tells its byte order.
  if (version != 0 && version % 0x10000 == 0) {
    return Invalid(
        "this GGUF file is big-endian. Fetch the little-endian one, or convert a copy with "
        "`gguf-convert-endian COPY little`.");
  }
  return Invalid("GGUF version ", version, " is not supported, only 2 and 3.",
                 version == 1 ? " Convert the model again." : "");
}

absl::StatusOr<ValueType> ReadValueType(Cursor& cursor) {
  TG_ASSIGN_OR_RETURN(const uint64_t number, cursor.Number(4));
  if (number < kValueTypes.size()) return kValueTypes[number];
  return Invalid("unknown value type ", number, " at byte ", cursor.position() - 4);
}

// `depth` is the number of arrays around the values.
absl::Status SkipValues(Cursor& cursor, ValueType type, uint64_t count, size_t depth) {
  if (type.kind != Kind::kString && type.kind != Kind::kArray) return cursor.Skip(count, type.size);
  if (type.kind == Kind::kArray && depth == kMaxArrayDepth)
    return Invalid("arrays are nested deeper than the limit of ", kMaxArrayDepth, " levels");
  TG_RETURN_IF_ERROR(cursor.Expect(count, type.size));
  for (; count > 0; --count) {
    ValueType element = {Kind::kOther, 1};
    if (type.kind == Kind::kArray) {
      TG_ASSIGN_OR_RETURN(element, ReadValueType(cursor));
    }
    TG_ASSIGN_OR_RETURN(const uint64_t length, cursor.Number(8));
    TG_RETURN_IF_ERROR(SkipValues(cursor, element, length, depth + 1));
  }
  return absl::OkStatus();
}

// Null for a key that has no bearing on where the tensors are.
std::optional<uint64_t>* FieldFor(std::string_view key, Header& header) {
  if (key == "general.alignment") return &header.alignment;
  if (key == "split.no") return &header.part;
  if (key == "split.count") return &header.parts;
  if (key == "split.tensors.count") return &header.tensors_in_all_parts;
  return nullptr;
}

absl::Status ReadValue(Cursor& cursor, std::optional<uint64_t>* field) {
  TG_ASSIGN_OR_RETURN(const ValueType type, ReadValueType(cursor));
  if (field == nullptr) return SkipValues(cursor, type, 1, 0);
  if (field->has_value()) return Invalid("it is given twice");
  if (type.kind != Kind::kUnsigned && type.kind != Kind::kSigned)
    return Invalid("it is not an integer");
  TG_ASSIGN_OR_RETURN(const uint64_t value, cursor.Number(type.size));
  if (type.kind == Kind::kSigned && value >> ((8 * type.size) - 1) != 0)
    return Invalid("it is negative");
  *field = value;
  return absl::OkStatus();
}

absl::StatusOr<TensorInfo> ReadTensor(Cursor& cursor) {
  TensorInfo tensor;
  TG_ASSIGN_OR_RETURN(tensor.name, cursor.Name(kMaxNameLength));
  if (absl::StrContains(tensor.name, '\0') || !IsUtf8(tensor.name))
    return Invalid("tensor \"", absl::CHexEscape(tensor.name.substr(0, 200)),
                   "\": its name is not UTF-8 text");
  TG_ASSIGN_OR_RETURN(const uint64_t rank, cursor.Number(4));
  if (rank > kMaxRank)
    return BadTensor(tensor.name, "it has ", rank, " dimensions, above the limit of ", kMaxRank);
  // The file lists the innermost dimension first.
  tensor.shape.resize(rank);
  for (size_t i = rank; i-- > 0;) {
    TG_ASSIGN_OR_RETURN(const uint64_t extent, cursor.Number(8));
    tensor.shape[i] = static_cast<int64_t>(std::min(extent, kLargestNumber));
  }
  TG_ASSIGN_OR_RETURN(const uint64_t type, cursor.Number(4));
  TG_RETURN_IF_ERROR(SetType(type, tensor));
  TG_ASSIGN_OR_RETURN(tensor.data.offset, cursor.Number(8));
  if (tensor.data.offset > kLargestNumber) return BadTensor(tensor.name, "its offset overflows");
  return tensor;
}

absl::StatusOr<std::vector<TensorInfo>> LocateWith(const Header& header, Bytes file_size,
                                                   Bytes alignment) {
  std::vector<TensorInfo> tensors = header.tensors;
  TG_RETURN_IF_ERROR(PlaceTensors(tensors, RoundUp(header.size, alignment), alignment, file_size));
  return tensors;
}

}  // namespace

absl::StatusOr<Header> ParseHeader(ReadBytes read, Bytes file_size) {
  TG_RETURN_IF_ERROR(CheckMagic(read));
  Cursor cursor(read, file_size);
  TG_RETURN_IF_ERROR(cursor.Skip(kMagic.size(), 1));
  TG_ASSIGN_OR_RETURN(const uint64_t version, cursor.Number(4));
  TG_RETURN_IF_ERROR(CheckVersion(version));
  TG_ASSIGN_OR_RETURN(const uint64_t tensor_count, cursor.Number(8));
  if (tensor_count > kMaxTensors)
    return Invalid("byte 8 gives ", tensor_count, " tensors, above the limit of ", kMaxTensors);
  TG_ASSIGN_OR_RETURN(const uint64_t entry_count, cursor.Number(8));
  TG_RETURN_IF_ERROR(cursor.Expect(entry_count, /*size=*/1));

  Header header;
  for (uint64_t i = 0; i < entry_count; ++i) {
    TG_ASSIGN_OR_RETURN(const std::string key, cursor.Name(kMaxKeyLength));
    if (const absl::Status status = ReadValue(cursor, FieldFor(key, header)); !status.ok())
      return WithContext(status, absl::StrCat("metadata ", Quote(key)));
  }
  if (header.alignment &&
      (!std::has_single_bit(*header.alignment) || *header.alignment > kLargestAlignment)) {
    return Invalid("general.alignment is ", *header.alignment,
                   ", which is not a power of two up to 2^31");
  }
  while (header.tensors.size() < tensor_count) {
    TG_ASSIGN_OR_RETURN(TensorInfo tensor, ReadTensor(cursor));
    header.tensors.push_back(std::move(tensor));
  }
  TG_RETURN_IF_ERROR(CheckNamesDiffer(header.tensors));
  header.size = Bytes(cursor.position());
  return header;
}

absl::StatusOr<std::vector<TensorInfo>> Locate(const Header& header, Bytes file_size,
                                               Bytes first_alignment) {
  if (header.alignment || first_alignment == kDefaultAlignment) {
    return LocateWith(header, file_size,
                      Bytes(header.alignment.value_or(kDefaultAlignment.count())));
  }
  // A part that gives no alignment has the default one. But the gguf package pads every part to the
  // alignment that it gives in the first alone. The size of the file decides: if both alignments
  // give exactly that, they put each tensor in the same place.
  absl::Status refusal;
  for (const Bytes alignment : {first_alignment, kDefaultAlignment}) {
    absl::StatusOr<std::vector<TensorInfo>> tensors = LocateWith(header, file_size, alignment);
    if (tensors.ok() && (tensors->empty() || file_size % alignment == Bytes())) return tensors;
    refusal.Update(tensors.ok() ? Truncated(file_size, "inside the last tensor's padding")
                                : tensors.status());
  }
  return refusal;
}

}  // namespace tidegate::internal::gguf
