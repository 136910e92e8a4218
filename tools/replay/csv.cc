#include "tidegate/tools/replay/csv.h"

#include <algorithm>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {
namespace {

using internal::Quote;
constexpr size_t kNone = std::string_view::npos;

bool AllDigits(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// "1,234,567" without its separators, or the text as it is if it is not grouped like that.
std::string Ungroup(std::string_view text, std::string_view separators) {
  const size_t first = text.find_first_not_of("0123456789");
  if (first == 0 || first > 3 || text[0] == '0' || !absl::StrContains(separators, text[first]) ||
      (text.size() - first) % 4 != 0) {
    return std::string(text);
  }
  std::string digits(text.substr(0, first));
  for (size_t at = first; at < text.size(); at += 4) {
    if (text[at] != text[first]) return std::string(text);
    digits += text.substr(at + 1, 3);
  }
  return digits;
}

// The digits of a whole number as a spreadsheet shows it, or the reason why it is none.
absl::StatusOr<std::string> PlainDigits(std::string_view text, char delimiter) {
  const auto refuse = absl::InvalidArgumentError;
  if (const size_t e = text.find_first_of("eE"); e != kNone) {
    std::string digits = absl::StrReplaceAll(text.substr(0, e), {{".", ""}, {",", ""}});
    const size_t point = std::min(text.find_first_of(".,"), e);
    uint32_t exponent = 0;
    if (!AllDigits(digits) || digits.size() + 1 < e ||
        !absl::SimpleAtoi(text.substr(e + 1), &exponent)) {
      return refuse("is not a whole number");
    }
    if (point + exponent > digits.size()) {
      return refuse("may have lost its last digits. Save the column as plain whole numbers.");
    }
    if (digits.find_first_not_of('0', point + exponent) != kNone) {
      return refuse("is not a whole number");
    }
    return digits.substr(0, point + exponent);
  }

  // Where commas divide cells, the decimal mark is a point. Elsewhere it may be either.
  const std::string_view separators = delimiter == ',' ? ", '" : ",. '";
  std::string grouped = Ungroup(text, separators);
  const size_t mark = text.find_last_of(".,");
  const bool zero_fraction = mark != kNone && text.find_first_not_of('0', mark + 1) == kNone &&
                             text.find(text[mark]) == mark;
  if (AllDigits(grouped)) {
    if (zero_fraction && delimiter != ',') {
      return refuse(absl::StrCat("could be ", text.substr(0, mark), " or ", grouped,
                                 ". Save the column as plain whole numbers."));
    }
    return grouped;
  }
  std::string whole = Ungroup(text.substr(0, mark), separators);
  if (!zero_fraction || !AllDigits(whole)) return refuse("is not a whole number");
  return whole;
}

}  // namespace

absl::StatusOr<bool> CsvReader::Next() {
  cells_.clear();
  while (cells_.empty() && !rest_.empty()) {
    line_ = next_line_++;
    if (rest_.starts_with("# ")) {
      rest_.remove_prefix(std::min(rest_.find_first_of("\r\n"), rest_.size()));
    }
    do {
      if (cells_.size() == kMaxColumns) {
        return absl::InvalidArgumentError(
            absl::StrCat("more than the limit of ", kMaxColumns, " columns"));
      }
      TG_ASSIGN_OR_RETURN(std::string cell, ReadCell());
      cells_.push_back(std::move(cell));
    } while (absl::ConsumePrefix(&rest_, std::string_view(&delimiter_, 1)));
    absl::ConsumePrefix(&rest_, "\r");
    absl::ConsumePrefix(&rest_, "\n");
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
  }
  return !cells_.empty();
}

absl::StatusOr<std::string> CsvReader::ReadCell() {
  std::string cell;
  rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
  while (absl::ConsumePrefix(&rest_, "\"")) {
    const size_t end = rest_.find('"');
    if (end == kNone) return absl::InvalidArgumentError("a quotation mark is never closed");
    cell += rest_.substr(0, end);
    next_line_ += std::ranges::count(rest_.substr(0, end), '\n');
    rest_.remove_prefix(end + 1);
    if (rest_.starts_with('"')) cell += '"';
  }
  size_t end = 0;
  while (end < rest_.size() && rest_[end] != delimiter_ && rest_[end] != '\n' &&
         rest_[end] != '\r') {
    ++end;
  }
  cell += rest_.substr(0, end);
  rest_.remove_prefix(end);

  if (!std::ranges::all_of(cell, absl::ascii_isascii)) {
    // Spreadsheets separate thousands with a no-break space or a typographic apostrophe. In a
    // Windows code page, the no-break space is the one byte 0xa0.
    absl::StrReplaceAll({{"\u00a0", " "}, {"\u202f", " "}, {"\u2019", "'"}}, &cell);
    if (std::ranges::all_of(cell, [](char c) { return absl::ascii_isascii(c) || c == '\xa0'; })) {
      std::ranges::replace(cell, '\xa0', ' ');
    }
  }
  // ="123" and '123 are how a spreadsheet is told to keep a number as text.
  std::string_view bare = absl::StripAsciiWhitespace(cell);
  if (bare.size() > 2 && bare.starts_with("=\"") && bare.ends_with('"')) {
    bare = bare.substr(2, bare.size() - 3);
  }
  return std::string(absl::StripPrefix(bare, "'"));
}

absl::StatusOr<int64_t> ParseInteger(std::string_view cell, char delimiter) {
  int64_t value = 0;
  if (absl::SimpleAtoi(cell, &value)) return value;
  if (absl::StartsWithIgnoreCase(cell, "0x") && absl::SimpleHexAtoi(cell, &value)) return value;

  std::string_view magnitude = cell;
  const bool negative = absl::ConsumePrefix(&magnitude, "-");
  const absl::StatusOr<std::string> digits = PlainDigits(magnitude, delimiter);
  if (digits.ok() && absl::SimpleAtoi(*digits, &value)) return negative ? -value : value;
  return absl::InvalidArgumentError(absl::StrCat(
      Quote(cell), " ", digits.ok() ? "does not fit in 63 bits" : digits.status().message()));
}

}  // namespace tidegate::tools
