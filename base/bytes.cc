#include "tidegate/base/bytes.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <ostream>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tidegate {
namespace {

constexpr std::array<std::string_view, 5> kUnitNames = {"B", "KiB", "MiB", "GiB", "TiB"};

std::optional<double> UnitSize(std::string_view unit) {
  if (unit.empty() || unit == "b") return 1;
  const size_t power = std::string_view("kmgt").find(unit.front());
  if (power == std::string_view::npos) return std::nullopt;
  unit.remove_prefix(1);
  if (unit.empty() || unit == "i" || unit == "ib") return std::pow(1024, power + 1);
  if (unit == "b") return std::pow(1000, power + 1);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<Bytes> Bytes::Parse(std::string_view text) {
  const std::string lower = absl::AsciiStrToLower(absl::StripAsciiWhitespace(text));
  const std::string_view view = lower;
  const size_t digits = std::min(view.find_first_not_of("0123456789."), view.size());
  const std::optional<double> unit = UnitSize(absl::StripAsciiWhitespace(view.substr(digits)));
  double number = 0;
  if (!unit || !absl::SimpleAtod(view.substr(0, digits), &number) ||
      (*unit == 1 && number != std::floor(number))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "\"", text, "\" is not a size. Write it like 96MiB, 1.5GB, 2g, or as a count of bytes."));
  }
  // A double holds every whole number up to 2^53 exactly.
  constexpr double kLargest = uint64_t{1} << 53;
  if (number * *unit > kLargest) {
    return absl::InvalidArgumentError(absl::StrCat("the size \"", text, "\" is above 8 PiB"));
  }
  return Bytes(std::llround(number * *unit));
}

std::string Bytes::ToString() const {
  if (*this == Unlimited()) return "unlimited";
  size_t power = 0;
  while (power + 1 < kUnitNames.size() && count_ >> (10 * (power + 1)) != 0) ++power;
  const uint64_t unit = uint64_t{1} << (10 * power);
  const uint64_t hundredths = (count_ / unit * 100) + (((count_ % unit * 100) + unit - 1) / unit);
  std::string number = absl::StrFormat("%d.%02d", hundredths / 100, hundredths % 100);
  while (number.back() == '0') number.pop_back();
  if (number.back() == '.') number.pop_back();
  return absl::StrCat(number, " ", kUnitNames[power]);
}

std::ostream& operator<<(std::ostream& out, Bytes bytes) { return out << bytes.count() << " B"; }

}  // namespace tidegate
