#include "tidegate/offload/internal/checkpoint/json_walk.h"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace tidegate::internal {
namespace {

using Kind = JsonValue::Kind;

// The limit on line breaks and tabs. The parser escapes each one as eight bytes in an error
// message, which would multiply its memory use. An indented index of a million tensors has three
// million.
constexpr std::ptrdiff_t kMaxLayoutCharacters = 8'000'000;

absl::Status SyntaxError(std::string_view text, size_t offset, std::string_view cause) {
  const auto line = std::ranges::count(text.substr(0, offset), '\n') + 1;
  return absl::InvalidArgumentError(
      absl::StrCat("invalid JSON at line ", line, ", byte ", offset, ": ", cause));
}

class Walker final : public nlohmann::json::json_sax_t {
 public:
  Walker(std::string_view text, absl::FunctionRef<absl::Status(const JsonValue&)> visit)
      : text_(text), visit_(visit) {}

  const absl::Status& status() const { return status_; }

  bool null() override { return Visit({.kind = Kind::kNull}); }
  bool boolean(bool /*value*/) override { return Visit({}); }
  bool number_integer(int64_t /*negative*/) override { return Visit({}); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return Visit({}); }
  bool binary(binary_t& /*value*/) override { return Visit({}); }
  bool number_unsigned(uint64_t value) override {
    if (std::cmp_greater(value, std::numeric_limits<int64_t>::max())) return Visit({});
    return Visit({.kind = Kind::kCount, .count = static_cast<int64_t>(value)});
  }
  bool string(std::string& value) override {
    return Visit({.kind = Kind::kString, .string = value});
  }
  bool key(std::string& value) override {
    path_.back() = std::move(value);
    return true;
  }
  bool start_object(size_t /*size*/) override { return Enter(Kind::kObject); }
  bool start_array(size_t /*size*/) override { return Enter(Kind::kArray); }
  bool end_object() override { return Leave(); }
  bool end_array() override { return Leave(); }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    // Keeps the cause, without the parser's own prefix or its echo of the input.
    std::string_view cause = std::string_view(error.what()).substr(0, 300);
    cause = cause.substr(0, cause.find("; last read"));
    for (const std::string_view prefix_end : {"] ", " - "}) {
      const size_t at = cause.find(prefix_end);
      if (at != std::string_view::npos) cause.remove_prefix(at + prefix_end.size());
    }
    status_ = SyntaxError(text_, std::max<size_t>(position, 1) - 1, cause);
    return false;
  }

 private:
  bool Visit(JsonValue value) {
    value.path = path_;
    status_ = visit_(value);
    return status_.ok();
  }

  bool Enter(Kind kind) {
    if (path_.size() == kMaxJsonDepth) {
      status_ = absl::InvalidArgumentError(
          absl::StrCat("the JSON is nested deeper than the limit of ", kMaxJsonDepth, " levels"));
      return false;
    }
    if (!Visit({.kind = kind})) return false;
    path_.emplace_back();
    return true;
  }

  bool Leave() {
    path_.pop_back();
    return true;
  }

  std::string_view text_;
  absl::FunctionRef<absl::Status(const JsonValue&)> visit_;
  std::vector<std::string> path_;
  absl::Status status_;
};

}  // namespace

absl::Status WalkJson(std::string_view text,
                      absl::FunctionRef<absl::Status(const JsonValue&)> visit) {
  // The parser would take a zero byte for the end of the text, and ignore what follows.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return SyntaxError(text, zero, "a zero byte, which UTF-8 text does not hold");
  }
  const auto is_layout = [](char c) { return c == '\n' || c == '\r' || c == '\t'; };
  if (std::ranges::count_if(text, is_layout) > kMaxLayoutCharacters) {
    return absl::InvalidArgumentError(absl::StrCat("the JSON has more than the limit of ",
                                                   kMaxLayoutCharacters, " line breaks and tabs"));
  }
  Walker walker(text, visit);
  nlohmann::json::sax_parse(text, &walker);
  return walker.status();
}

bool IsUtf8(const std::string& text) {
  using Handler = nlohmann::json::error_handler_t;
  const nlohmann::json value = text;
  // Replacing invalid UTF-8 and dropping it give the same result only if there is none.
  return value.dump(-1, ' ', false, Handler::replace) ==
         value.dump(-1, ' ', false, Handler::ignore);
}

}  // namespace tidegate::internal
