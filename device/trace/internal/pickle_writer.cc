#include "tidegate/device/trace/internal/pickle_writer.h"

#include <bit>
#include <utility>

#include "tidegate/base/internal/printable.h"

namespace tidegate::internal {
namespace {

// The names are those of Python's pickletools.
constexpr char kAppend = 'a';
constexpr char kBinGet = 'h';
constexpr char kBinInt1 = 'K';
constexpr char kBinUnicode = 'X';
constexpr char kEmptyDict = '}';
constexpr char kEmptyList = ']';
constexpr char kLong1 = '\x8a';
constexpr char kLongBinGet = 'j';
constexpr char kLongBinPut = 'r';
constexpr char kMark = '(';
constexpr char kSetItems = 'u';
constexpr char kStop = '.';
constexpr char kTuple2 = '\x86';

}  // namespace

void PickleWriter::Opcode(char opcode, uint64_t argument, int argument_bytes) {
  bytes_ += opcode;
  for (int i = 0; i < argument_bytes; ++i, argument >>= 8U) bytes_ += static_cast<char>(argument);
}

void PickleWriter::Integer(uint64_t value) {
  if (value <= UINT8_MAX) {
    Opcode(kBinInt1, value, 1);
    return;
  }
  // The length leaves room for a sign bit.
  const int length = static_cast<int>(std::bit_width(value) / 8) + 1;
  bytes_ += kLong1;
  Opcode(static_cast<char>(length), value, length);
}

void PickleWriter::Text(std::string_view text) {
  Memoized(texts_, text, [&] {
    const std::string printable = Printable(text);
    Opcode(kBinUnicode, printable.size(), 4);
    bytes_ += printable;
  });
}

void PickleWriter::Dict(Body fields) {
  bytes_ += {kEmptyDict, kMark};
  fields();
  bytes_ += kSetItems;
}

void PickleWriter::Field(std::string_view key, Body value) {
  Text(key);
  value();
}

void PickleWriter::Field(std::string_view key, uint64_t value) {
  Text(key);
  Integer(value);
}

void PickleWriter::Field(std::string_view key, std::string_view value) {
  Text(key);
  Text(value);
}

void PickleWriter::List(Body items) {
  bytes_ += kEmptyList;
  items();
}

// Items are appended one at a time: the viewer passes a batch as arguments, and a long batch
// overflows its stack.
void PickleWriter::Item(Body value) {
  value();
  bytes_ += kAppend;
}

void PickleWriter::Pair(uint64_t first, uint64_t second) {
  Integer(first);
  Integer(second);
  bytes_ += kTuple2;
}

void PickleWriter::Shared(std::string_view key, Body value) { Memoized(shared_, key, value); }

void PickleWriter::Memoized(Memo& memo, std::string_view key, Body value) {
  if (const auto found = memo.find(key); found != memo.end()) {
    const bool is_short = found->second <= UINT8_MAX;
    Opcode(is_short ? kBinGet : kLongBinGet, found->second, is_short ? 1 : 4);
    return;
  }
  value();
  const auto index = static_cast<uint32_t>(texts_.size() + shared_.size());
  memo.emplace(key, index);
  Opcode(kLongBinPut, index, 4);
}

std::string PickleWriter::Finish() && { return std::move(bytes_) + kStop; }

}  // namespace tidegate::internal
