#include "tidegate/offload/internal/checkpoint/gguf_files.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/io/held_files.h"
#include "tidegate/offload/internal/checkpoint/gguf.h"
#include "tidegate/offload/internal/checkpoint/tensor_list.h"

namespace tidegate::internal::gguf {
namespace {

using Tensors = std::vector<TensorInfo>;

constexpr std::string_view kFetchAll = ". Fetch all parts from one version, and keep their names.";

// What a file's name says of the parts. A file that is not split is the only one.
class PartNames {
 public:
  explicit PartNames(std::string path) : path_(std::move(path)) {
    constexpr size_t kEndLength = std::string_view("-00001-of-00003").size() + kSuffix.size();
    if (path_.size() < kEndLength || !absl::EndsWithIgnoreCase(path_, kSuffix)) return;
    const std::string end = path_.substr(path_.size() - kEndLength);
    uint64_t number = 0;
    uint64_t count = 0;
    if (absl::SimpleAtoi(end.substr(1, 5), &number) &&
        absl::SimpleAtoi(end.substr(10, 5), &count) && number >= 1 && number <= count &&
        end.starts_with(Numbers(number, count))) {
      numbers_at_ = path_.size() - kEndLength;
      count_ = count;
    }
  }

  uint64_t count() const { return count_; }

  // Parts count from 0 here and in the metadata, and from 1 in names and messages.
  std::string PathOf(uint64_t part) const {
    if (count_ == 1) return path_;
    const std::string numbers = Numbers(part + 1, count_);
    return std::string(path_).replace(numbers_at_, numbers.size(), numbers);
  }

 private:
  static std::string Numbers(uint64_t number, uint64_t count) {
    return absl::StrCat("-", absl::Dec(number, absl::kZeroPad5), "-of-",
                        absl::Dec(count, absl::kZeroPad5));
  }

  const std::string path_;
  size_t numbers_at_ = 0;
  uint64_t count_ = 1;
};

absl::Status CheckIsPart(const Header& header, uint64_t part, uint64_t parts) {
  // llama.cpp's gguf-split leaves a count of 0 in a file that it has merged.
  const uint64_t given_parts = std::max<uint64_t>(header.parts.value_or(1), 1);
  const uint64_t given_part = given_parts > 1 ? header.part.value_or(0) : 0;
  if (given_parts == parts && given_part == part) return absl::OkStatus();
  if (parts == 1) {
    return Invalid("this is part ", given_part + 1, " of ", given_parts,
                   ", but its name does not end as in \"-00001-of-00002.gguf\", so the others "
                   "cannot be found",
                   kFetchAll);
  }
  return Invalid("its name says part ", part + 1, " of ", parts, ", but its metadata says part ",
                 given_part + 1, " of ", given_parts, kFetchAll);
}

// Collects the tensors of the parts, which it is given in order.
class Joiner {
 public:
  explicit Joiner(uint64_t parts) : parts_(parts) {}

  absl::Status Add(const File& file, uint64_t part) {
    const Bytes size = file.info().size;
    const auto read = [&](uint64_t offset, Bytes length) { return file.ReadText(offset, length); };
    TG_ASSIGN_OR_RETURN(const Header header, ParseHeader(read, size));
    TG_RETURN_IF_ERROR(CheckIsPart(header, part, parts_));
    if (part == 0) {
      first_alignment_ = Bytes(header.alignment.value_or(kDefaultAlignment.count()));
      if (parts_ > 1) announced_ = header.tensors_in_all_parts;
    } else if (header.tensors_in_all_parts != announced_) {
      return Invalid("it belongs to a model of ", header.tensors_in_all_parts.value_or(0),
                     " tensors, and the first part to one of ", announced_.value_or(0), kFetchAll);
    }
    TG_ASSIGN_OR_RETURN(Tensors tensors, Locate(header, size, first_alignment_));
    header_bytes_ += header.size;
    if (tensors_.size() + tensors.size() > kMaxTensors || header_bytes_ > kMaxHeaderSize) {
      return Invalid("the parts up to this one are above the limit of ", kMaxTensors,
                     " tensors, or of ", kMaxHeaderSize.count(), " bytes of headers");
    }
    const std::shared_ptr<const FileInfo> held = Hold(file);
    for (TensorInfo& tensor : tensors) {
      tensor.data.file = held;
      tensors_.push_back(std::move(tensor));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensors> Finish(const std::string& path) && {
    std::ranges::stable_sort(tensors_, {}, &TensorInfo::name);
    const auto twice = std::ranges::adjacent_find(tensors_, {}, &TensorInfo::name);
    if (twice != tensors_.end()) {
      return Invalid("tensor ", Quote(twice->name), " is in two parts, ", twice->data.file->path,
                     " and ", std::next(twice)->data.file->path, kFetchAll);
    }
    if (announced_ && *announced_ != tensors_.size()) {
      return Invalid(path, ": its ", parts_, " parts hold ", tensors_.size(),
                     " tensors, but split.tensors.count is ", *announced_, kFetchAll);
    }
    return std::move(tensors_);
  }

 private:
  const uint64_t parts_;
  Bytes first_alignment_ = kDefaultAlignment;
  std::optional<uint64_t> announced_;
  Bytes header_bytes_;
  Tensors tensors_;
};

}  // namespace

std::string FirstPartOf(const std::string& path) { return PartNames(path).PathOf(0); }

absl::StatusOr<Tensors> ReadFiles(const std::string& path) {
  const PartNames names(path);
  Joiner joiner(names.count());
  for (uint64_t part = 0; part < names.count(); ++part) {
    const std::string part_path = names.PathOf(part);
    const absl::StatusOr<std::shared_ptr<File>> file = File::Open(part_path);
    if (!file.ok() && names.count() == 1) return file.status();
    TG_RETURN_IF_ERROR(WithContext(
        file.status(),
        absl::StrCat("part ", part + 1, " of ", names.count(), " is missing or unusable")));
    TG_RETURN_IF_ERROR(WithContext(joiner.Add(**file, part), part_path));
  }
  return std::move(joiner).Finish(path);
}

}  // namespace tidegate::internal::gguf
