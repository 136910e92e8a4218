#include "tidegate/tools/replay/allocation_csv.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/cli/text.h"
#include "tidegate/tools/replay/allocation_list_builder.h"
#include "tidegate/tools/replay/allocation_table.h"
#include "tidegate/tools/replay/csv.h"

namespace tidegate::tools {
namespace {

using internal::Quote;
using Column = AllocationTable::Column;
using Operation = AllocationList::Operation;
using Kind = Operation::Kind;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::Status AtLine(size_t line, const absl::Status& status) {
  return status.ok() ? status : WithContext(status, absl::StrCat("line ", line));
}

// Reads the rows of either format.
class RowReader {
 public:
  explicit RowReader(AllocationTable table) : table_(std::move(table)) {}

  absl::StatusOr<AllocationList> Read() && {
    while (true) {
      const absl::StatusOr<bool> more = table_.Next();
      TG_RETURN_IF_ERROR(AtLine(table_.line(), more.status()));
      if (!*more) break;
      TG_RETURN_IF_ERROR(
          AtLine(table_.line(), table_.is_rmm_log() ? ReadRmmRow() : ReadLifetime()));
    }
    allocating_streams_ = builder_.list().streams;
    for (const auto& [allocation, labels] : uses_) {
      TG_RETURN_IF_ERROR(
          AtLine(builder_.list().blocks[allocation.block].line, AddUses(allocation, labels)));
    }
    FreeLeftovers();
    return std::move(builder_).Build();
  }

 private:
  // A stream is any label. Numbers are compared by value, and no label means stream 0.
  std::string StreamKey(std::string_view label) const {
    const absl::StatusOr<int64_t> number =
        label.empty() || label == "(nil)" ? 0 : ParseInteger(label, table_.delimiter());
    return number.ok() ? absl::StrCat(*number) : std::string(label);
  }

  absl::StatusOr<uint16_t> StreamNumber(std::string_view label) {
    return builder_.StreamNumber(StreamKey(label));
  }

  absl::StatusOr<Bytes> RowSize() const {
    TG_ASSIGN_OR_RETURN(const int64_t size, table_.Integer(Column::kSize));
    if (size < 0) return Invalid("size ", size, " is negative");
    return Bytes(size);
  }

  absl::StatusOr<Operation> NewBlock() {
    TG_ASSIGN_OR_RETURN(const Bytes size, RowSize());
    return builder_.AddBlock(size, StreamKey(table_.Text(Column::kStream)), table_.line());
  }

  // A spreadsheet's row of totals would otherwise pass for one more block.
  bool IsRowOfTotals() const {
    const absl::StatusOr<int64_t> size = table_.Integer(Column::kSize);
    if (builder_.list().blocks.empty() || !size.ok() || *size < 0 || Bytes(*size) != sum_of_sizes_)
      return false;
    const std::string id = absl::AsciiStrToLower(table_.Text(Column::kId));
    for (const std::string_view word : absl::StrSplit(id, absl::ByAnyChar(" :()"))) {
      if (word == "total" || word == "totals" || word == "sum") return table_.AtLastRow();
    }
    return false;
  }

  absl::Status ReadLifetime() {
    if (IsRowOfTotals()) {
      builder_.list().totals_line = table_.line();
      return absl::OkStatus();
    }
    TG_ASSIGN_OR_RETURN(const int64_t lower, table_.Integer(Column::kLower));
    TG_ASSIGN_OR_RETURN(const int64_t upper, table_.Integer(Column::kUpper));
    if (upper < lower) return Invalid("upper (", upper, ") is before lower (", lower, ")");
    const std::string_view id = table_.Text(Column::kId);
    if (id.empty()) return Invalid("id is missing");
    if (const auto [first, added] = id_lines_.emplace(id, table_.line()); !added) {
      return Invalid("id ", Quote(id), " was already used on line ", first->second);
    }
    TG_ASSIGN_OR_RETURN(const Operation allocation, NewBlock());
    sum_of_sizes_ += allocation.size;

    if (const std::string_view labels = table_.Text(Column::kUsedOn); !labels.empty()) {
      uses_.emplace_back(allocation, labels);
    }
    builder_.AddLifetime(allocation, lower, upper);
    return absl::OkStatus();
  }

  // Whether the label is in the stream column of any row.
  bool Allocates(std::string_view label) const {
    const std::optional<uint16_t> stream = builder_.FindStream(StreamKey(label));
    return stream && *stream < allocating_streams_;
  }

  // Splits a used_on cell. A space may divide labels or be part of one, and only the stream column
  // can tell which, so this runs after every row has been read.
  std::vector<std::string_view> SplitLabels(std::string_view cell) const {
    if (Allocates(cell)) return {cell};
    const auto allocates = [this](std::string_view word) { return Allocates(word); };
    const auto is_number = [this](std::string_view word) {
      return ParseInteger(word, table_.delimiter()).ok();
    };
    // In a file of semicolons, "1,0" is a spreadsheet's way to write stream 1.
    const absl::ByAnyChar separators(table_.delimiter() == ',' ? ";|," : ";|");
    std::vector<std::string_view> labels;
    for (std::string_view part : absl::StrSplit(cell, separators, absl::SkipWhitespace())) {
      part = absl::StripAsciiWhitespace(part);
      const std::vector<std::string_view> words = absl::StrSplit(part, ' ', absl::SkipEmpty());
      if (!Allocates(part) &&
          (std::ranges::all_of(words, is_number) || std::ranges::any_of(words, allocates))) {
        labels.insert(labels.end(), words.begin(), words.end());
      } else {
        labels.push_back(part);
      }
    }
    return labels;
  }

  absl::Status AddUses(const Operation& allocation, std::string_view labels) {
    std::vector<uint16_t>& used_on = builder_.list().blocks[allocation.block].used_on;
    for (const std::string_view label : SplitLabels(labels)) {
      TG_ASSIGN_OR_RETURN(const uint16_t stream, StreamNumber(label));
      if (stream != allocation.stream && std::ranges::count(used_on, stream) == 0) {
        used_on.push_back(stream);
      }
    }
    return absl::OkStatus();
  }

  absl::Status ReadRmmRow() {
    const std::string action = absl::AsciiStrToLower(table_.Text(Column::kAction));
    if (action == "allocate failure") {
      ++builder_.list().failed_allocations;
      return absl::OkStatus();
    }
    if (action != "allocate" && action != "free") {
      return Invalid("action ", Quote(table_.Text(Column::kAction)),
                     " is not allocate, free or allocate failure");
    }
    const std::string_view text = table_.Text(Column::kPointer);
    uint64_t pointer = 0;
    if (text != "(nil)" && !absl::SimpleHexAtoi(text, &pointer)) {
      return Invalid("pointer ", Quote(text), " is not a hexadecimal address");
    }
    return action == "free" ? RmmFree(pointer) : RmmAllocate(pointer);
  }

  absl::Status RmmAllocate(uint64_t pointer) {
    TG_ASSIGN_OR_RETURN(const Operation allocation, NewBlock());
    builder_.Append(allocation);
    // Empty blocks all have the null pointer, so their frees cannot be told apart.
    if (pointer == 0 && allocation.size == 0_B) {
      builder_.Append(FreeOf(allocation));
    } else if (const auto [earlier, added] = live_.emplace(pointer, allocation); !added) {
      return Invalid("pointer 0x", absl::Hex(pointer),
                     " is allocated again, but is live since line ",
                     builder_.list().blocks[earlier->second.block].line);
    }
    return absl::OkStatus();
  }

  absl::Status RmmFree(uint64_t pointer) {
    TG_ASSIGN_OR_RETURN(const Bytes size, RowSize());
    const auto allocation = live_.extract(pointer);
    if (!allocation) {
      if (pointer == 0) return absl::OkStatus();
      return Invalid("pointer 0x", absl::Hex(pointer),
                     " is freed but is not live. The log must begin before its allocation.");
    }
    Operation free = FreeOf(allocation.mapped());
    if (size != free.size) {
      return Invalid("pointer 0x", absl::Hex(pointer), " is freed with size ", size.count(),
                     ", but line ", builder_.list().blocks[free.block].line, " allocated ",
                     free.size.count());
    }
    TG_ASSIGN_OR_RETURN(free.stream, StreamNumber(table_.Text(Column::kStream)));
    builder_.Append(free);
    return absl::OkStatus();
  }

  // Frees the blocks that RMM's log leaves live.
  void FreeLeftovers() {
    std::vector<Operation> frees;
    frees.reserve(live_.size());
    for (const auto& [pointer, allocation] : live_) frees.push_back(FreeOf(allocation));
    std::ranges::sort(frees, {}, &Operation::block);
    for (const Operation& free : frees) builder_.Append(free);
  }

  AllocationTable table_;
  AllocationListBuilder builder_;
  // For a table of lifetimes: the line of each id, and the sum that a row of totals would show.
  absl::flat_hash_map<std::string, size_t> id_lines_;
  Bytes sum_of_sizes_;
  // The used_on cells. Streams that only they name are numbered after those that allocate.
  std::vector<std::pair<Operation, std::string>> uses_;
  size_t allocating_streams_ = 0;
  // For RMM's log: the allocation behind each live pointer.
  absl::flat_hash_map<uint64_t, Operation> live_;
};

absl::StatusOr<std::string> TextOf(std::string bytes, size_t enough = std::string::npos) {
  absl::StatusOr<std::string> text = DecodeText(std::move(bytes), enough);
  if (!text.ok())
    return Invalid(text.status().message(), ". A trace is a CSV file or a memory snapshot.");
  // DOS tools end a text with this character.
  if (text->ends_with('\x1a')) text->pop_back();
  return text;
}

}  // namespace

absl::StatusOr<AllocationList> FromCsv(std::string bytes) {
  TG_ASSIGN_OR_RETURN(const std::string text, TextOf(std::move(bytes)));
  TG_ASSIGN_OR_RETURN(AllocationTable table, AllocationTable::Open(text));
  return RowReader(std::move(table)).Read();
}

absl::Status CheckCsvHeader(std::string start) {
  TG_ASSIGN_OR_RETURN(const std::string text,
                      TextOf(std::move(start), AllocationTable::kHeaderSearchBytes));
  return AllocationTable::Open(text).status();
}

std::string ToCsv(const AllocationList& list) {
  // An operation's position is its tick.
  std::vector<std::pair<size_t, size_t>> lifetimes(list.blocks.size());
  for (size_t tick = 0; tick < list.operations.size(); ++tick) {
    auto& [lower, upper] = lifetimes[list.operations[tick].block];
    (list.operations[tick].kind == Kind::kAllocate ? lower : upper) = tick;
  }
  std::string csv = "id,lower,upper,size,stream,used_on\n";
  for (size_t id = 0; id < lifetimes.size(); ++id) {
    const auto [lower, upper] = lifetimes[id];
    const Operation& allocation = list.operations[lower];
    std::vector<uint16_t> used_on = list.blocks[id].used_on;
    if (const uint16_t freed_on = list.operations[upper].stream; freed_on != allocation.stream) {
      used_on.push_back(freed_on);
    }
    absl::StrAppend(&csv, id, ",", lower, ",", upper, ",", allocation.size.count(), ",",
                    allocation.stream, ",", absl::StrJoin(used_on, ";"), "\n");
  }
  return csv;
}

}  // namespace tidegate::tools
