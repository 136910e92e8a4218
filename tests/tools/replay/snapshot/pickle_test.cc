#include "tidegate/tools/replay/snapshot/pickle.h"

#include <array>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::tools {
namespace {

using std::string_view_literals::operator""sv;
using test::Must;
using Kind = Pickle::Value::Kind;

constexpr std::array kKeys = {"a"sv};

absl::StatusOr<Pickle> Read(std::string_view bytes, size_t max_values = 1000) {
  return Pickle::Read(bytes, {.keys = kKeys, .bulky_key = "frames", .max_values = max_values});
}

std::string Show(const Pickle& pickle, Pickle::Value value) {
  if (value.kind == Kind::kInteger) return absl::StrCat(value.bits);
  if (value.kind == Kind::kNegative) return absl::StrCat(static_cast<int64_t>(value.bits));
  if (value.kind == Kind::kText) return std::string(pickle.Text(value));
  if (value.kind != Kind::kList) return "?";
  std::string text = "[ ";
  for (const Pickle::Value item : pickle.Items(value)) text += Show(pickle, item) + " ";
  return text + "]";
}

// pickle.dumps(), with protocols 0 to 5, of
// {"a": [0, 300, 70000, -2, 2**40, 2**64 - 1, 2**64, -2**40, None, True, 1.5, "t", (1, 2), s, s],
//  "z": 1}, where s = [7].
constexpr std::array kProtocols = {
    "(dp0\nVa\np1\n(lp2\nI0\naI300\naI70000\naI-2\naL1099511627776L\naL18446744073709551615L\naL18446744073709551616L\naL-1099511627776L\naNaI01\naF1.5\naVt\np3\na(I1\nI2\ntp4\na(lp5\nI7\naag5\nasVz\np6\nI1\ns."sv,
    "}q\000(X\001\000\000\000aq\001]q\002(K\000M,\001Jp\021\001\000J\376\377\377\377L1099511627776L\nL18446744073709551615L\nL18446744073709551616L\nL-1099511627776L\nNI01\nG\077\370\000\000\000\000\000\000X\001\000\000\000tq\003(K\001K\002tq\004]q\005K\007ah\005eX\001\000\000\000zq\006K\001u."sv,
    "\200\002}q\000(X\001\000\000\000aq\001]q\002(K\000M,\001Jp\021\001\000J\376\377\377\377\212\006\000\000\000\000\000\001\212\011\377\377\377\377\377\377\377\377\000\212\011\000\000\000\000\000\000\000\000\001\212\006\000\000\000\000\000\377N\210G\077\370\000\000\000\000\000\000X\001\000\000\000tq\003K\001K\002\206q\004]q\005K\007ah\005eX\001\000\000\000zq\006K\001u."sv,
    "\200\003}q\000(X\001\000\000\000aq\001]q\002(K\000M,\001Jp\021\001\000J\376\377\377\377\212\006\000\000\000\000\000\001\212\011\377\377\377\377\377\377\377\377\000\212\011\000\000\000\000\000\000\000\000\001\212\006\000\000\000\000\000\377N\210G\077\370\000\000\000\000\000\000X\001\000\000\000tq\003K\001K\002\206q\004]q\005K\007ah\005eX\001\000\000\000zq\006K\001u."sv,
    "\200\004\225d\000\000\000\000\000\000\000}\224(\214\001a\224]\224(K\000M,\001Jp\021\001\000J\376\377\377\377\212\006\000\000\000\000\000\001\212\011\377\377\377\377\377\377\377\377\000\212\011\000\000\000\000\000\000\000\000\001\212\006\000\000\000\000\000\377N\210G\077\370\000\000\000\000\000\000\214\001t\224K\001K\002\206\224]\224K\007ah\005e\214\001z\224K\001u."sv,
    "\200\005\225d\000\000\000\000\000\000\000}\224(\214\001a\224]\224(K\000M,\001Jp\021\001\000J\376\377\377\377\212\006\000\000\000\000\000\001\212\011\377\377\377\377\377\377\377\377\000\212\011\000\000\000\000\000\000\000\000\001\212\006\000\000\000\000\000\377N\210G\077\370\000\000\000\000\000\000\214\001t\224K\001K\002\206\224]\224K\007ah\005e\214\001z\224K\001u."sv,
};

TEST(PickleTest, ReadsEveryProtocol) {
  for (const std::string_view bytes : kProtocols) {
    EXPECT_TRUE(Pickle::Begins(bytes));
    const Pickle pickle = Must(Read(bytes));
    EXPECT_EQ(Show(pickle, pickle.Find(pickle.root(), "a").value_or(Pickle::Value{})),
              "[ 0 300 70000 -2 1099511627776 18446744073709551615 ? -1099511627776 ? ? ? t "
              "[ 1 2 ] [ 7 ] [ 7 ] ]");
    EXPECT_FALSE(pickle.Find(pickle.root(), "z"));
  }
}

TEST(PickleTest, EveryTruncationIsNamed) {
  for (const std::string_view bytes : kProtocols) {
    for (size_t size = 0; size < bytes.size(); ++size) {
      EXPECT_ERROR(Read(bytes.substr(0, size)), kInvalidArgument, "cut short");
    }
  }
  EXPECT_ERROR(Read("\x8d\xff\xff\xff\xff\xff\xff\xff\xff."), kInvalidArgument, "cut short");
}

TEST(PickleTest, RefusesAllButPlainDataByName) {
  EXPECT_ERROR(Read("]cbuiltins\nprint\n)Ra."), kInvalidArgument,
               "byte 1: the pickle holds GLOBAL of \"builtins.print\"");
  EXPECT_ERROR(Read("Vm\nVf\n\x93."), kInvalidArgument, "STACK_GLOBAL of \"m.f\"");
  EXPECT_ERROR(Read("(im\nC\n."), kInvalidArgument, "INST of \"m.C\"");
  for (const auto& [code, name] : {std::pair{"R", "REDUCE"},
                                   {"b", "BUILD"},
                                   {"o", "OBJ"},
                                   {"\x81", "NEWOBJ"},
                                   {"\x92", "NEWOBJ_EX"},
                                   {"P", "PERSID"},
                                   {"Q", "BINPERSID"},
                                   {"\x82", "EXT1"},
                                   {"\x83", "EXT2"},
                                   {"\x84", "EXT4"},
                                   {"\x8f", "EMPTY_SET"},
                                   {"\x97", "NEXT_BUFFER"}}) {
    EXPECT_ERROR(Read(absl::StrCat("NN", code, ".")), kInvalidArgument,
                 absl::StrCat("holds ", name, ","));
  }
}

TEST(PickleTest, RefusesDamage) {
  for (const std::string_view bytes : {".", "Nl.", "](a.", "NNa.", "]NNs.", "}(Nu.", "g0\n.",
                                       "Np9\n.", "Npx\n.", "S\n.", "\xff"}) {
    EXPECT_ERROR(Read(bytes), kInvalidArgument, "damaged");
  }
  EXPECT_ERROR(Read("\x80\x06N."), kInvalidArgument, "protocol 6");
  EXPECT_ERROR(Read("N.N."), kInvalidArgument, "2 bytes follow");
  EXPECT_OK(Read("N.\0\0 \r\n"sv));
}

TEST(PickleTest, LimitsDepth) {
  const auto nested = [](size_t levels) { return ")" + std::string(levels - 1, '\x85') + "."; };
  EXPECT_OK(Read(nested(64)));
  EXPECT_ERROR(Read(nested(65)), kInvalidArgument, "deeper than 64");
}

TEST(PickleTest, LimitsValuesWhereverTheyAreHeld) {
  for (const std::string_view piece : {"N", "(", "Na", "\x94", "]0"}) {
    std::string bytes = "]";
    for (int i = 0; i < 1000; ++i) bytes += piece;
    EXPECT_ERROR(Read(bytes + "N."), kInvalidArgument, "limit of 1000 values");
  }
}

TEST(PickleTest, StackTracesDoNotAddUp) {
  const auto repeated = [](std::string_view key) {
    std::string bytes = "}";
    for (int i = 0; i < 10; ++i)
      absl::StrAppend(&bytes, "V", key, "\n(", std::string(500, 'N'), "ls");
    return bytes + ".";
  };
  EXPECT_OK(Read(repeated("frames")));
  EXPECT_ERROR(Read(repeated("others")), kInvalidArgument, "limit");
}

TEST(PickleTest, ATableIsNotTakenForOne) {
  for (const std::string_view text : {"\x80 prices\n", "(draft)\n", "id,lower", ""}) {
    EXPECT_FALSE(Pickle::Begins(text)) << text;
  }
}

}  // namespace
}  // namespace tidegate::tools
