#include "tidegate/tools/replay/allocation_table.h"

#include <algorithm>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {
namespace {

// "Used On", "used_on" and "UsedOn" are one name.
std::string Simplify(std::string_view name) {
  std::string simple = absl::AsciiStrToLower(name);
  std::erase_if(simple, [](char c) { return !absl::ascii_isalnum(c); });
  return simple;
}

}  // namespace

absl::StatusOr<AllocationTable> AllocationTable::Open(std::string_view text) {
  if (absl::StripAsciiWhitespace(text).empty())
    return absl::InvalidArgumentError("the file is empty");
  for (const char delimiter : {',', ';', '\t', '|'}) {
    AllocationTable search(text.substr(0, kHeaderSearchBytes), delimiter);
    while (search.reader_.Next().value_or(false)) {
      const absl::StatusOr<bool> found = search.AdoptHeader();
      if (!found.ok()) return WithContext(found.status(), absl::StrCat("line ", search.line()));
      if (!*found) continue;
      AllocationTable table = search;
      table.reader_ = CsvReader(text, delimiter);
      while (table.line() < search.line()) {
        TG_RETURN_IF_ERROR(table.reader_.Next().status());
        if (!table.HoldsData()) continue;
        return absl::InvalidArgumentError(absl::StrCat(
            "line ", table.line(), ": a row of data is above the header, which is on line ",
            search.line(), ". Move the header to the top."));
      }
      return table;
    }
  }
  if (text.starts_with("PK\x03\x04") || text.starts_with("\xd0\xcf\x11\xe0")) {
    return absl::InvalidArgumentError("this is a workbook or an archive. Save the trace as CSV.");
  }
  if (text.starts_with("\x1f\x8b") || text.starts_with("\x28\xb5\x2f\xfd") ||
      text.starts_with("\3757zXZ")) {
    return absl::InvalidArgumentError("it is compressed (gzip, zstd or xz). Unpack it first.");
  }
  if (text.starts_with("version https://git-lfs")) {
    return absl::InvalidArgumentError("this is a Git LFS pointer. Run `git lfs pull`.");
  }
  const std::string_view first = text.substr(0, std::min<size_t>(text.find_first_of("\r\n"), 60));
  return absl::InvalidArgumentError(absl::StrCat(
      "line 1: \"", absl::CHexEscape(first),
      "\" is not the header of a trace, and none follows. It needs the columns id,lower,upper,size "
      "or RMM's Thread,Time,Action,Pointer,Size,Stream."));
}

bool AllocationTable::HoldsData() const {
  if (!Integer(Column::kSize).ok()) return false;
  return is_rmm_log() ? !Text(Column::kAction).empty() && !Text(Column::kPointer).empty()
                      : Integer(Column::kLower).ok() && Integer(Column::kUpper).ok();
}

absl::StatusOr<bool> AllocationTable::AdoptHeader() {
  header_ = reader_.cells();
  positions_ = {};
  std::string_view repeated;
  for (size_t position = 0; position < header_.size(); ++position) {
    const auto* const name = std::ranges::find(kNames, Simplify(header_[position]));
    if (name == kNames.end()) continue;
    std::optional<size_t>& slot = positions_[name - kNames.begin()];
    if (slot) repeated = header_[position];
    slot = position;
  }
  const bool has_lifetimes = Has(Column::kId) && Has(Column::kLower) && Has(Column::kUpper);
  if (!Has(Column::kSize) || !(has_lifetimes || is_rmm_log())) return false;
  if (!repeated.empty()) {
    return absl::InvalidArgumentError(absl::StrCat("two columns are named ", repeated));
  }
  return true;
}

absl::StatusOr<bool> AllocationTable::Next() {
  while (true) {
    TG_ASSIGN_OR_RETURN(const bool more, reader_.Next());
    if (!more) return false;
    // Files that were joined end to end repeat their header.
    if (reader_.cells() == header_) continue;
    if (reader_.cells().size() <= header_.size()) return true;
    return absl::InvalidArgumentError(absl::StrCat("the row has ", reader_.cells().size(),
                                                   " cells, but the header has ", header_.size()));
  }
}

bool AllocationTable::AtLastRow() const { return !AllocationTable(*this).Next().value_or(true); }

std::string_view AllocationTable::Text(Column column) const {
  const std::optional<size_t> position = positions_[static_cast<size_t>(column)];
  if (!position || *position >= reader_.cells().size()) return {};
  return reader_.cells()[*position];
}

absl::StatusOr<int64_t> AllocationTable::Integer(Column column) const {
  const std::string_view name = kNames[static_cast<size_t>(column)];
  const std::string_view cell = Text(column);
  if (cell.empty()) return absl::InvalidArgumentError(absl::StrCat(name, " is missing"));
  absl::StatusOr<int64_t> value = ParseInteger(cell, delimiter());
  if (value.ok()) return value;
  return absl::InvalidArgumentError(absl::StrCat(name, " ", value.status().message()));
}

}  // namespace tidegate::tools
