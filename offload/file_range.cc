#include "tidegate/offload/file_range.h"

#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"
#include "tidegate/io/file.h"
#include "tidegate/io/held_files.h"

namespace tidegate {

absl::StatusOr<FileRange> FileRange::Open(const std::string& path, uint64_t offset, Bytes length) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<internal::File> file, internal::File::Open(path));
  FileRange range{internal::Hold(*file), offset, length};
  TG_RETURN_IF_ERROR(range.Check());
  return range;
}

absl::Status FileRange::Check() const {
  if (file == nullptr) {
    return absl::InvalidArgumentError("the range has no file. Make it with FileRange::Open().");
  }
  if (Bytes(offset) <= file->size && length <= file->size - Bytes(offset)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(file->path, ": cannot take ", length.count(),
                                                 " bytes from byte ", offset, ": it ends at ",
                                                 file->size.count()));
}

Bytes SkewOf(const FileRange& range, FilePlacement placement) {
  const bool skewed = placement == FilePlacement::kInPlace && range.length > Bytes();
  return skewed ? Bytes(range.offset) % internal::File::kDirectAlignment : Bytes();
}

}  // namespace tidegate
