#include "tidegate/offload/safetensors_writer.h"

#include <algorithm>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "nlohmann/json.hpp"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/io/atomic_file.h"
#include "tidegate/offload/internal/checkpoint/json_walk.h"
#include "tidegate/offload/internal/checkpoint/safetensors.h"

namespace tidegate::safetensors {
namespace {

using internal::Quote;
namespace reader = internal::safetensors;

absl::StatusOr<std::string> JsonString(const std::string& text) {
  if (internal::IsUtf8(text)) return nlohmann::json(text).dump();
  return absl::InvalidArgumentError(absl::StrCat(Quote(text), " is not UTF-8"));
}

struct Placed {
  size_t entry = 0;
  Bytes size;
};

absl::StatusOr<std::vector<Placed>> LayOut(std::span<const Entry> entries) {
  std::vector<Placed> layout;
  for (const Entry& entry : entries) {
    const absl::StatusOr<Bytes> size = ContiguousSize(entry.dtype, entry.shape);
    TG_RETURN_IF_ERROR(WithContext(size.status(), absl::StrCat("tensor ", Quote(entry.name))));
    layout.push_back({layout.size(), *size});
  }
  std::ranges::stable_sort(layout, std::greater(), [&](const Placed& placed) {
    return BitWidth(entries[placed.entry].dtype);
  });
  return layout;
}

absl::StatusOr<std::string> MakeHeader(std::span<const Entry> entries,
                                       std::span<const Placed> layout, const Metadata& metadata) {
  std::vector<std::string> notes;
  for (const auto& [key, value] : metadata) {
    TG_ASSIGN_OR_RETURN(const std::string json_key, JsonString(key));
    TG_ASSIGN_OR_RETURN(const std::string json_value, JsonString(value));
    notes.push_back(absl::StrCat(json_key, ":", json_value));
  }
  std::vector<std::string> fields;
  if (!notes.empty())
    fields.push_back(absl::StrCat(R"("__metadata__":{)", absl::StrJoin(notes, ","), "}"));
  uint64_t end = 0;
  for (const Placed& placed : layout) {
    const Entry& entry = entries[placed.entry];
    TG_ASSIGN_OR_RETURN(const std::string name, JsonString(entry.name));
    const uint64_t begin = end;
    if (__builtin_add_overflow(begin, placed.size.count(), &end) || end > INT64_MAX) {
      return absl::InvalidArgumentError("the tensors are too large for one file");
    }
    fields.push_back(absl::StrCat(name, R"(:{"dtype":")", DtypeName(entry.dtype), R"(","shape":[)",
                                  absl::StrJoin(entry.shape, ","), R"(],"data_offsets":[)", begin,
                                  ",", end, "]}"));
  }
  std::string header = absl::StrCat("{", absl::StrJoin(fields, ","), "}");
  const uint64_t length = RoundUp(Bytes(header.size()), 8_B).count();
  header.resize(length, ' ');

  // The header goes through the reader's checks, so that a file that cannot be read back, such as
  // one with a duplicate name, never replaces a good one.
  const std::string prefix(reinterpret_cast<const char*>(&length), sizeof(length));
  const Bytes file_size = reader::kLengthSize + Bytes(length + end);
  TG_RETURN_IF_ERROR(reader::ParseHeaderLength(prefix, file_size).status());
  TG_RETURN_IF_ERROR(reader::ParseHeader(header, file_size).status());
  return prefix + header;
}

absl::Status WriteFile(const std::string& path, std::span<const Entry> entries,
                       absl::FunctionRef<absl::Status(size_t, Append)> produce,
                       const Metadata& metadata) {
  TG_ASSIGN_OR_RETURN(const std::vector<Placed> layout, LayOut(entries));
  TG_ASSIGN_OR_RETURN(const std::string header, MakeHeader(entries, layout, metadata));
  internal::AtomicFile file(path);
  TG_RETURN_IF_ERROR(file.Open());
  TG_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(header))));
  for (const Placed& placed : layout) {
    Bytes given;
    // The first write error is kept here, in case `produce` ignores it.
    absl::Status status;
    const absl::Status produced = produce(placed.entry, [&](std::span<const std::byte> piece) {
      given += Bytes(piece.size());
      if (status.ok()) status = file.Append(piece);
      return status;
    });
    status.Update(produced);
    if (status.ok() && given != placed.size) {
      status = absl::InvalidArgumentError(absl::StrCat(
          "it has ", placed.size.count(), " bytes, but ", given.count(), " were given"));
    }
    TG_RETURN_IF_ERROR(
        WithContext(status, absl::StrCat("tensor ", Quote(entries[placed.entry].name))));
  }
  return file.Commit();
}

}  // namespace

absl::Status Write(const std::string& path, std::span<const Entry> entries,
                   absl::FunctionRef<absl::Status(size_t entry, Append append)> produce,
                   const Metadata& metadata) {
  return WithContext(WriteFile(path, entries, produce, metadata), path);
}

}  // namespace tidegate::safetensors
