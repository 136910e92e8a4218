// Every opcode of pickle's protocols 0 to 5, and what a reader of plain data does with it.

#ifndef TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_OPCODES_H_
#define TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_OPCODES_H_

#include <array>
#include <cstdint>
#include <string_view>

namespace tidegate::tools::pickle {

enum class Action : uint8_t {
  kSkip,
  kProtocol,
  kStop,
  kMark,
  kPop,
  kDuplicate,
  kOther,
  kDecimal,
  kSigned,
  kUnsigned,
  kText,
  kQuotedText,
  kNewList,
  kNewDict,
  kAppend,
  kSetItems,
  kGet,
  kPut,
  kMemoize,
  // These are refused, the first two with the name that they would import.
  kImport,
  kImportFromStack,
  kRefuse,
};

// What follows an opcode: `width` bytes, a length of `width` bytes and then that many, or a line.
enum class Argument : uint8_t { kFixed, kCounted, kLine };

inline constexpr int kToMark = -1;

struct Opcode {
  char code;
  // As in Python's pickletools.
  std::string_view name;
  Action action;
  Argument argument;
  uint8_t width;
  // How many values it takes off the stack, or kToMark.
  int operands;
};

inline constexpr auto kOpcodes = std::to_array<Opcode>({
    {'I', "INT", Action::kDecimal, Argument::kLine, 0, 0},
    {'J', "BININT", Action::kSigned, Argument::kFixed, 4, 0},
    {'K', "BININT1", Action::kUnsigned, Argument::kFixed, 1, 0},
    {'M', "BININT2", Action::kUnsigned, Argument::kFixed, 2, 0},
    {'L', "LONG", Action::kDecimal, Argument::kLine, 0, 0},
    {'\x8a', "LONG1", Action::kSigned, Argument::kCounted, 1, 0},
    {'\x8b', "LONG4", Action::kSigned, Argument::kCounted, 4, 0},
    {'S', "STRING", Action::kQuotedText, Argument::kLine, 0, 0},
    {'T', "BINSTRING", Action::kText, Argument::kCounted, 4, 0},
    {'U', "SHORT_BINSTRING", Action::kText, Argument::kCounted, 1, 0},
    {'B', "BINBYTES", Action::kOther, Argument::kCounted, 4, 0},
    {'C', "SHORT_BINBYTES", Action::kOther, Argument::kCounted, 1, 0},
    {'\x8e', "BINBYTES8", Action::kOther, Argument::kCounted, 8, 0},
    {'\x96', "BYTEARRAY8", Action::kOther, Argument::kCounted, 8, 0},
    {'\x97', "NEXT_BUFFER", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x98', "READONLY_BUFFER", Action::kRefuse, Argument::kFixed, 0, 0},
    {'N', "NONE", Action::kOther, Argument::kFixed, 0, 0},
    {'\x88', "NEWTRUE", Action::kOther, Argument::kFixed, 0, 0},
    {'\x89', "NEWFALSE", Action::kOther, Argument::kFixed, 0, 0},
    {'V', "UNICODE", Action::kText, Argument::kLine, 0, 0},
    {'\x8c', "SHORT_BINUNICODE", Action::kText, Argument::kCounted, 1, 0},
    {'X', "BINUNICODE", Action::kText, Argument::kCounted, 4, 0},
    {'\x8d', "BINUNICODE8", Action::kText, Argument::kCounted, 8, 0},
    {'F', "FLOAT", Action::kOther, Argument::kLine, 0, 0},
    {'G', "BINFLOAT", Action::kOther, Argument::kFixed, 8, 0},
    {']', "EMPTY_LIST", Action::kNewList, Argument::kFixed, 0, 0},
    {'a', "APPEND", Action::kAppend, Argument::kFixed, 0, 1},
    {'e', "APPENDS", Action::kAppend, Argument::kFixed, 0, kToMark},
    {'l', "LIST", Action::kNewList, Argument::kFixed, 0, kToMark},
    {')', "EMPTY_TUPLE", Action::kNewList, Argument::kFixed, 0, 0},
    {'t', "TUPLE", Action::kNewList, Argument::kFixed, 0, kToMark},
    {'\x85', "TUPLE1", Action::kNewList, Argument::kFixed, 0, 1},
    {'\x86', "TUPLE2", Action::kNewList, Argument::kFixed, 0, 2},
    {'\x87', "TUPLE3", Action::kNewList, Argument::kFixed, 0, 3},
    {'}', "EMPTY_DICT", Action::kNewDict, Argument::kFixed, 0, 0},
    {'d', "DICT", Action::kNewDict, Argument::kFixed, 0, kToMark},
    {'s', "SETITEM", Action::kSetItems, Argument::kFixed, 0, 2},
    {'u', "SETITEMS", Action::kSetItems, Argument::kFixed, 0, kToMark},
    {'\x8f', "EMPTY_SET", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x90', "ADDITEMS", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x91', "FROZENSET", Action::kRefuse, Argument::kFixed, 0, 0},
    {'0', "POP", Action::kPop, Argument::kFixed, 0, 1},
    {'2', "DUP", Action::kDuplicate, Argument::kFixed, 0, 0},
    {'(', "MARK", Action::kMark, Argument::kFixed, 0, 0},
    {'1', "POP_MARK", Action::kPop, Argument::kFixed, 0, kToMark},
    {'g', "GET", Action::kGet, Argument::kLine, 0, 0},
    {'h', "BINGET", Action::kGet, Argument::kFixed, 1, 0},
    {'j', "LONG_BINGET", Action::kGet, Argument::kFixed, 4, 0},
    {'p', "PUT", Action::kPut, Argument::kLine, 0, 0},
    {'q', "BINPUT", Action::kPut, Argument::kFixed, 1, 0},
    {'r', "LONG_BINPUT", Action::kPut, Argument::kFixed, 4, 0},
    {'\x94', "MEMOIZE", Action::kMemoize, Argument::kFixed, 0, 0},
    {'\x82', "EXT1", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x83', "EXT2", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x84', "EXT4", Action::kRefuse, Argument::kFixed, 0, 0},
    {'c', "GLOBAL", Action::kImport, Argument::kLine, 0, 0},
    {'\x93', "STACK_GLOBAL", Action::kImportFromStack, Argument::kFixed, 0, 2},
    {'R', "REDUCE", Action::kRefuse, Argument::kFixed, 0, 0},
    {'b', "BUILD", Action::kRefuse, Argument::kFixed, 0, 0},
    {'i', "INST", Action::kImport, Argument::kLine, 0, 0},
    {'o', "OBJ", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x81', "NEWOBJ", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x92', "NEWOBJ_EX", Action::kRefuse, Argument::kFixed, 0, 0},
    {'\x80', "PROTO", Action::kProtocol, Argument::kFixed, 1, 0},
    {'.', "STOP", Action::kStop, Argument::kFixed, 0, 1},
    {'\x95', "FRAME", Action::kSkip, Argument::kFixed, 8, 0},
    {'P', "PERSID", Action::kRefuse, Argument::kFixed, 0, 0},
    {'Q', "BINPERSID", Action::kRefuse, Argument::kFixed, 0, 0},
});

}  // namespace tidegate::tools::pickle

#endif  // TIDEGATE_TOOLS_REPLAY_SNAPSHOT_PICKLE_OPCODES_H_
