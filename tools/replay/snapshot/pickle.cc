#include "tidegate/tools/replay/snapshot/pickle.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/tools/replay/snapshot/pickle_opcodes.h"

namespace tidegate::tools {
namespace {

using pickle::Action;
using pickle::Argument;
using pickle::Opcode;
using Value = Pickle::Value;
using Kind = Value::Kind;

constexpr uint64_t kNewestProtocol = 5;
// An empty container takes as much memory as this many values.
constexpr size_t kContainerCost = 2;

constexpr auto kOpcodeOf = [] {
  std::array<const Opcode*, 256> table{};
  for (const Opcode& opcode : pickle::kOpcodes) table[static_cast<uint8_t>(opcode.code)] = &opcode;
  return table;
}();

absl::Status Damaged(std::string_view how) {
  return absl::InvalidArgumentError(absl::StrCat("the pickle is damaged: ", how));
}

absl::Status CutShort() {
  return absl::InvalidArgumentError("the pickle is cut short. Copy or record it again.");
}

absl::Status Refuse(const Opcode& opcode, std::string_view imported = "") {
  return absl::InvalidArgumentError(absl::StrCat(
      "the pickle holds ", opcode.name, imported.empty() ? "" : " of " + internal::Quote(imported),
      ", and only dictionaries, lists, text and numbers are read. Nothing in it was run."));
}

uint64_t LittleEndian(std::string_view bytes) {
  uint64_t number = 0;
  for (size_t i = bytes.size(); i-- > 0;) number = number << 8U | static_cast<uint8_t>(bytes[i]);
  return number;
}

Value Signed(std::string_view bytes) {
  const bool negative = !bytes.empty() && static_cast<uint8_t>(bytes.back()) >= 0x80;
  // An address with its top bit set has a ninth byte, for the sign.
  if (bytes.size() == 9 && bytes.back() == 0) bytes.remove_suffix(1);
  if (bytes.size() > 8) return {};
  const uint64_t sign = negative && bytes.size() < 8 ? ~uint64_t{0} << (8 * bytes.size()) : 0;
  return {.kind = negative ? Kind::kNegative : Kind::kInteger, .bits = LittleEndian(bytes) | sign};
}

Value Decimal(std::string_view line) {
  line = absl::StripSuffix(line, "L");
  // False and True.
  if (line == "00" || line == "01") return {};
  if (uint64_t number = 0; absl::SimpleAtoi(line, &number)) {
    return {.kind = Kind::kInteger, .bits = number};
  }
  if (int64_t number = 0; absl::SimpleAtoi(line, &number)) {
    return {.kind = Kind::kNegative, .bits = static_cast<uint64_t>(number)};
  }
  return {};
}

}  // namespace

class Pickle::Reader {
 public:
  Reader(std::string_view bytes, const Options& options)
      : pickle_(bytes), options_(options), rest_(bytes) {}

  absl::StatusOr<Pickle> Read() && {
    while (!stopped_) {
      const size_t offset = pickle_.bytes_.size() - rest_.size();
      if (const absl::Status status = Step(); !status.ok()) {
        return WithContext(status, absl::StrCat("byte ", offset));
      }
    }
    // PyTorch pads the pickle that it puts in a web page, and editors pad text.
    if (rest_.find_first_not_of(std::string_view("\0\r\n\t ", 5)) != std::string_view::npos) {
      return absl::InvalidArgumentError(
          absl::StrCat(rest_.size(),
                       " bytes follow the end of the pickle. Save each snapshot to its own file."));
    }
    return std::move(pickle_);
  }

 private:
  absl::Status Step() {
    if (rest_.empty()) return CutShort();
    const Opcode* const opcode = kOpcodeOf[static_cast<uint8_t>(rest_.front())];
    if (opcode == nullptr) return Damaged("this is no opcode");
    rest_.remove_prefix(1);
    TG_ASSIGN_OR_RETURN(const std::string_view argument, TakeArgument(*opcode));
    TG_RETURN_IF_ERROR(TakeOperands(opcode->operands));
    TG_RETURN_IF_ERROR(Apply(*opcode, argument));
    if (contained_ + stack_.size() + marks_.size() + memo_.size() <= options_.max_values) {
      return absl::OkStatus();
    }
    return absl::InvalidArgumentError(
        absl::StrCat("the pickle holds more than the limit of ", options_.max_values, " values"));
  }

  absl::StatusOr<std::string_view> Take(uint64_t count) {
    if (count > rest_.size()) return CutShort();
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  absl::StatusOr<std::string_view> TakeArgument(const Opcode& opcode) {
    if (opcode.argument == Argument::kLine) {
      TG_ASSIGN_OR_RETURN(const std::string_view line, Take(rest_.find('\n')));
      rest_.remove_prefix(1);
      // Protocol 0 is text, which Windows may have given its own line ends.
      return absl::StripSuffix(line, "\r");
    }
    TG_ASSIGN_OR_RETURN(const std::string_view fixed, Take(opcode.width));
    return opcode.argument == Argument::kFixed ? fixed : Take(LittleEndian(fixed));
  }

  // The values above the last mark.
  size_t Available() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  absl::Status TakeOperands(int operands) {
    const size_t count = operands == pickle::kToMark ? Available() : operands;
    if (count > Available()) return Damaged("a value is missing");
    if (operands == pickle::kToMark) {
      if (marks_.empty()) return Damaged("a mark is missing");
      marks_.pop_back();
    }
    const auto first = stack_.end() - static_cast<ptrdiff_t>(count);
    operands_.assign(first, stack_.end());
    stack_.erase(first, stack_.end());
    return absl::OkStatus();
  }

  absl::StatusOr<Value> Top() const {
    if (Available() == 0) return Damaged("a value is missing");
    return stack_.back();
  }

  absl::Status Push(const absl::StatusOr<Value>& value) {
    if (value.ok()) stack_.push_back(*value);
    return value.status();
  }

  Value TextAt(std::string_view text) const {
    return {.kind = Kind::kText,
            .length = static_cast<uint32_t>(text.size()),
            .bits = static_cast<uint64_t>(text.data() - pickle_.bytes_.data())};
  }

  absl::Status Apply(const Opcode& opcode, std::string_view argument) {
    switch (opcode.action) {
      case Action::kSkip:
      case Action::kPop:
        break;
      case Action::kProtocol:
        if (LittleEndian(argument) <= kNewestProtocol) break;
        return absl::InvalidArgumentError(absl::StrCat("pickle protocol ", LittleEndian(argument),
                                                       " is newer than ", kNewestProtocol));
      case Action::kStop:
        pickle_.root_ = operands_[0];
        stopped_ = true;
        break;
      case Action::kMark:
        marks_.push_back(stack_.size());
        break;
      case Action::kDuplicate:
        return Push(Top());
      case Action::kOther:
        return Push(Value{});
      case Action::kDecimal:
        return Push(Decimal(argument));
      case Action::kSigned:
        return Push(Signed(argument));
      case Action::kUnsigned:
        return Push(Value{.kind = Kind::kInteger, .bits = LittleEndian(argument)});
      case Action::kText:
        return Push(TextAt(argument));
      case Action::kQuotedText:
        if (argument.size() < 2) return Damaged("a text has no quotes");
        return Push(TextAt(argument.substr(1, argument.size() - 2)));
      case Action::kNewList:
        return Create(Kind::kList);
      case Action::kNewDict:
        return Create(Kind::kDict);
      case Action::kAppend:
        return Fill(Kind::kList);
      case Action::kSetItems:
        return Fill(Kind::kDict);
      case Action::kGet:
        return Push(Recall(MemoIndex(opcode, argument)));
      case Action::kPut:
        return Remember(MemoIndex(opcode, argument));
      case Action::kMemoize:
        return Remember(memo_.size());
      case Action::kImport:
        return Refuse(opcode, absl::StrCat(argument, ".", TakeArgument(opcode).value_or("")));
      case Action::kImportFromStack:
        return Refuse(opcode,
                      absl::StrCat(pickle_.Text(operands_[0]), ".", pickle_.Text(operands_[1])));
      case Action::kRefuse:
        return Refuse(opcode);
    }
    return absl::OkStatus();
  }

  static uint64_t MemoIndex(const Opcode& opcode, std::string_view argument) {
    if (opcode.argument == Argument::kFixed) return LittleEndian(argument);
    uint64_t index = 0;
    return absl::SimpleAtoi(argument, &index) ? index : UINT64_MAX;
  }

  absl::StatusOr<Value> Recall(uint64_t index) const {
    if (index >= memo_.size()) return Damaged("a reference names no value");
    return memo_[index];
  }

  absl::Status Remember(uint64_t index) {
    // Picklers count up from 0 or 1, so no index can ask for much memory.
    if (index > memo_.size() + 1) return Damaged("a value's number is out of order");
    if (index >= memo_.size()) memo_.resize(index + 1);
    TG_ASSIGN_OR_RETURN(memo_[index], Top());
    return absl::OkStatus();
  }

  absl::Status Create(Kind kind) {
    stack_.push_back({.kind = kind, .bits = pickle_.containers_.size()});
    pickle_.containers_.emplace_back();
    depths_.push_back(1);
    contained_ += kContainerCost;
    return Fill(kind);
  }

  // Puts the operands into the container at the top of the stack.
  absl::Status Fill(Kind kind) {
    TG_ASSIGN_OR_RETURN(const Value container, Top());
    if (container.kind != kind) return Damaged("items are added to the wrong kind of value");
    int& depth = depths_[container.bits];
    for (const Value& item : operands_) {
      if (item.kind != Kind::kList && item.kind != Kind::kDict) continue;
      depth = std::max(depth, depths_[item.bits] + 1);
      if (depth <= kMaxDepth) continue;
      return absl::InvalidArgumentError(
          absl::StrCat("the pickle is nested deeper than ", kMaxDepth, " levels"));
    }
    std::vector<Value>& contents = pickle_.containers_[container.bits];
    if (kind == Kind::kList) {
      contents.insert(contents.end(), operands_.begin(), operands_.end());
      contained_ += operands_.size();
      return absl::OkStatus();
    }
    if (operands_.size() % 2 != 0) return Damaged("a key has no value");
    for (size_t i = 0; i < operands_.size(); i += 2) Set(contents, operands_[i], operands_[i + 1]);
    return absl::OkStatus();
  }

  void Set(std::vector<Value>& dict, Value key, Value value) {
    if (key.kind != Kind::kText) return;
    const std::string_view name = pickle_.Text(key);
    if (name == options_.bulky_key && value.kind == Kind::kList) {
      contained_ -= std::exchange(pickle_.containers_[value.bits], {}).size();
    }
    if (std::ranges::find(options_.keys, name) == options_.keys.end()) return;
    for (size_t i = 0; i < dict.size(); i += 2) {
      if (pickle_.Text(dict[i]) != name) continue;
      dict[i + 1] = value;
      return;
    }
    dict.insert(dict.end(), {key, value});
    contained_ += 2;
  }

  Pickle pickle_;
  Options options_;
  std::string_view rest_;
  bool stopped_ = false;
  std::vector<Value> stack_;
  std::vector<size_t> marks_;
  std::vector<Value> memo_;
  // What the current opcode took off the stack.
  std::vector<Value> operands_;
  // The depth of nesting of each container.
  std::vector<int> depths_;
  // Counts towards max_values: the values in containers, plus kContainerCost for each container.
  size_t contained_ = 0;
};

bool Pickle::Begins(std::string_view bytes) {
  // A CSV file in a Windows code page may begin with this byte too, as a euro sign. Then text
  // follows it, and not a protocol's number.
  if (bytes.starts_with('\x80')) return bytes.size() > 1 && static_cast<uint8_t>(bytes[1]) < '\t';
  // Protocols 0 and 1 have no header.
  constexpr auto kStarts =
      std::to_array<std::string_view>({"(dp0", "(dp1", "(lp0", "(lp1", "}q", "]q"});
  return std::ranges::any_of(kStarts, [&](auto start) { return bytes.starts_with(start); });
}

absl::StatusOr<Pickle> Pickle::Read(std::string_view bytes, const Options& options) {
  return Reader(bytes, options).Read();
}

std::string_view Pickle::Text(Value value) const {
  return value.kind == Kind::kText ? bytes_.substr(value.bits, value.length) : "";
}

std::span<const Value> Pickle::Items(Value list) const {
  if (list.kind != Kind::kList) return {};
  return containers_[list.bits];
}

std::optional<Value> Pickle::Find(Value dict, std::string_view key) const {
  if (dict.kind != Kind::kDict) return std::nullopt;
  const std::vector<Value>& contents = containers_[dict.bits];
  for (size_t i = 0; i < contents.size(); i += 2) {
    if (Text(contents[i]) == key) return contents[i + 1];
  }
  return std::nullopt;
}

}  // namespace tidegate::tools
