#include "tidegate/tools/replay/allocation_file.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::tools {
namespace {

using test::Must;

constexpr std::string_view kHeader = "id,lower,upper,size\n";
constexpr std::string_view kRmmHeader = "Thread,Time,Action,Pointer,Size,Stream\n";

// "+0:8@1" allocates block 0, of 8 bytes, on stream 1.
std::string Describe(const std::string& text) {
  const absl::StatusOr<AllocationList> list = ParseAllocations(text);
  if (!list.ok()) return list.status().ToString();
  std::string all;
  for (const auto& [kind, stream, block, size] : list->operations) {
    absl::StrAppend(&all, kind == AllocationList::Operation::Kind::kFree ? "-" : "+", block, ":",
                    size.count(), "@", stream, " ");
  }
  return absl::StrCat(all, "peak ", list->peak_live.count());
}

std::string Utf16(std::string_view ascii) {
  std::string wide = "\xff\xfe";
  for (const char c : ascii) wide += {c, '\0'};
  return wide;
}

TEST(AllocationFileTest, FreesComeFirstOnATie) {
  EXPECT_EQ(Describe(absl::StrCat(kHeader, "late,5,9,20\nearly,-1,5,10\ninstant,5,5,1\n")),
            "+1:10@0 -1:10@0 +2:1@0 -2:1@0 +0:20@0 -0:20@0 peak 20");
}

TEST(AllocationFileTest, NumbersStreamsDensely) {
  const AllocationList list = Must(ParseAllocations(
      "id,lower,upper,size,stream,used_on\na,0,1,8,70,\nb,0,1,8,copy,0x46;9;9;copy\n"));
  EXPECT_EQ(list.streams, 3);
  EXPECT_TRUE(list.blocks[0].used_on.empty());
  EXPECT_EQ(list.blocks[1].used_on, (std::vector<uint16_t>{0, 2}));
}

TEST(AllocationFileTest, KeepsAStreamLabelWithASpaceWhole) {
  for (const auto& [cell, streams] :
       std::vector<std::pair<std::string, std::vector<uint16_t>>>{{"copy stream", {1}},
                                                                  {"copy stream; copy", {1, 2}},
                                                                  {"side lane", {3}},
                                                                  {"copy other", {2, 3}},
                                                                  {"7 8", {3, 4}}}) {
    const AllocationList list =
        Must(ParseAllocations("id,lower,upper,size,stream,used_on\na,0,1,8,main," + cell +
                              "\nb,0,1,8,copy stream\nc,0,1,8,copy\n"));
    EXPECT_EQ(list.blocks[0].used_on, streams) << cell;
  }
}

TEST(AllocationFileTest, TotalsAreAWholeWordInTheLastRow) {
  for (const auto& [rows, blocks] :
       std::vector<std::pair<std::string, size_t>>{{"Total,,,100\n", 1},
                                                   {"Grand total:,,,100\n\n# end\n", 1},
                                                   {"b,0,1,100\ntotal_loss,0,1,200\n", 3},
                                                   {"b,0,1,100\nsummary,0,1,200\n", 3},
                                                   {"b,0,1,100\ntotal,0,1,200\nc,0,1,8\n", 4}}) {
    const AllocationList list = Must(ParseAllocations(absl::StrCat(kHeader, "a,0,1,100\n", rows)));
    EXPECT_EQ(list.blocks.size(), blocks) << rows;
    EXPECT_EQ(list.totals_line, blocks == 1 ? 3 : 0) << rows;
  }
}

TEST(AllocationFileTest, RefusesDataAboveTheHeader) {
  for (const std::string& text : {absl::StrCat("Title\na,0,1,8\n", kHeader),
                                  absl::StrCat("Title\n1,t,allocate,0x10,8,0\n", kRmmHeader)}) {
    EXPECT_ERROR(ParseAllocations(text), kInvalidArgument,
                 "line 2: a row of data is above the header");
  }
}

TEST(AllocationFileTest, ReadsAnRmmLog) {
  const std::string log = absl::StrCat(kRmmHeader,
                                       "7,10:00:00.000001,allocate,0x7f00,256,0x0\n"
                                       "7,10:00:00.000002,allocate failure,(nil),999999,0x0\n"
                                       "7,10:00:00.000003,allocate,(nil),0,0\n"
                                       "7,10:00:00.000004,free,(nil),0,0\n"
                                       "8,10:00:00.000005,free,0x7f00,256,0x55aa\n"
                                       "7,10:00:00.000006,allocate,0x7f00,100,0x55aa\n");
  EXPECT_EQ(Describe(log), "+0:256@0 +1:0@0 -1:0@0 -0:256@1 +2:100@1 -2:100@1 peak 256");
  EXPECT_EQ(Must(ParseAllocations(log)).failed_allocations, 1);
}

TEST(AllocationFileTest, ReadsTheSameHoweverItWasSaved) {
  const std::string clean = absl::StrCat(kHeader, "0,0,2,1234567\n1,1,3,3072\n");
  // Excel's "Unicode text".
  const std::string utf16 = Utf16(absl::StrReplaceAll(clean, {{",", "\t"}, {"\n", "\r\n"}}));
  std::vector<std::string> variants = {
      utf16,
      utf16.substr(2),
      "\xef\xbb\xbf" + clean,
      "Gr\xf6\xdf"
      "e, in a Windows code page\n" +
          clean,
      clean + "\x1a",
      "sep=,\n" + clean,
      clean + "Total,1,5,1237639\n",
      "Run 3; exported,,\n,,,\n" + clean + ",,,\n\n# the end\n",
      clean.substr(0, clean.size() - 1),
      "Size ,Note,ID,Lower,Upper\n1234567,\"two\nlines, \"\"quoted\"\"\",0,0,2\n3072,,1,1,3\n",
      "id;lower;upper;size\n0;0;2;1.234.567\n1;1,0;3;3.072,00\n"};
  for (const auto& change :
       std::vector<std::pair<std::string_view, std::string_view>>{{"\n", "\r\n"},
                                                                  {"\n", "\r"},
                                                                  {"\n", ",,\n"},
                                                                  {",", ";"},
                                                                  {",", " , "},
                                                                  {"3072", "\"3,072\""},
                                                                  {"3072", "3072.0"},
                                                                  {"3072", "3\u00a0072"},
                                                                  {"3072", "3.072E+03"},
                                                                  {"3072", "=\"3072\""}}) {
    variants.push_back(absl::StrReplaceAll(clean, {change}));
  }
  for (const std::string& variant : variants) {
    EXPECT_EQ(Describe(variant), "+0:1234567@0 +1:3072@0 -0:1234567@0 -1:3072@0 peak 1237639")
        << variant;
  }
}

TEST(AllocationFileTest, ReadsALongUtf16FileWhereverItsSurrogatePairsFall) {
  // The start of a long file is decoded alone, and in one of these it ends inside a pair.
  const test::ScratchFolder folder;
  for (const std::string_view comment : {"# ", "#  "}) {
    std::string bytes = Utf16(absl::StrCat(kHeader, "a,0,1,8\n", comment));
    for (int i = 0; i < 150'000; ++i) bytes += "\x3c\xd8\x0a\xdf";
    EXPECT_EQ(Must(ReadAllocations(folder.Write("long.csv", bytes))).peak_live, 8_B);
  }
}

TEST(AllocationFileTest, DoesNotGuessAtANumber) {
  EXPECT_ERROR(ParseAllocations(absl::StrCat(kHeader, "0,0,1,1.54E+08\n")), kInvalidArgument,
               "lost its last digits");
  EXPECT_ERROR(ParseAllocations("id;lower;upper;size\n0;0;1;4.000\n"), kInvalidArgument,
               "could be 4 or 4000");
}

TEST(AllocationFileTest, GivesTheLineAndCauseOfDamage) {
  for (const auto& [row, cause] : std::vector<std::pair<std::string, std::string>>{
           {"b,0,1", "size is missing"},
           {"b,0,1,1,024", "the row has 5 cells"},
           {"b,0,1,big", "size \"big\" is not a whole number"},
           {"b,0,1,1.5", "size \"1.5\" is not a whole number"},
           {"b,0,1,-8", "size -8 is negative"},
           {"b,0,1,99999999999999999999", "size \"99999999999999999999\" does not fit"},
           {"b,0,1,9000000000000000000", "size 9000000000000000000 is above the limit"},
           {"b,0,1,1125899906842624", "the live blocks pass the limit"},
           {"b,2,1,8", "upper (1) is before lower (2)"},
           {"a,0,1,8", "id \"a\" was already used on line 2"},
           {"\"b,0,1,8", "a quotation mark is never closed"}}) {
    EXPECT_ERROR(ParseAllocations(absl::StrCat(kHeader, "a,0,1,8\n", row)), kInvalidArgument,
                 "line 3: " + cause);
  }
}

TEST(AllocationFileTest, RefusesAnRmmLogThatContradictsItself) {
  for (const auto& [row, cause] : std::vector<std::pair<std::string, std::string>>{
           {"free,0x20,8", "pointer 0x20 is freed but is not live"},
           {"free,0x10,9", "pointer 0x10 is freed with size 9"},
           {"allocate,0x10,8", "pointer 0x10 is allocated again"},
           {"allocate,here,8", "pointer \"here\" is not"},
           {"resize,0x10,8", "action \"resize\""}}) {
    EXPECT_ERROR(
        ParseAllocations(absl::StrCat(kRmmHeader, "1,t,allocate,0x10,8,0\n1,t,", row, ",0\n")),
        kInvalidArgument, "line 3: " + cause);
  }
}

TEST(AllocationFileTest, RefusesWhatIsNotATrace) {
  EXPECT_ERROR(ParseAllocations(""), kInvalidArgument, "empty");
  EXPECT_ERROR(ParseAllocations("0,0,1,8\n"), kInvalidArgument, "id,lower,upper,size");
  EXPECT_ERROR(ParseAllocations("id,lower,upper,size,size\n"), kInvalidArgument, "two columns");
  EXPECT_ERROR(ParseAllocations("PK\x03\x04..."), kInvalidArgument, "as CSV");
  EXPECT_ERROR(ReadAllocations(testing::TempDir()), kInvalidArgument, "a folder");
}

TEST(AllocationFileTest, RefusesMoreStreamsThanTheLimit) {
  std::string text = "id,lower,upper,size,stream\n";
  for (size_t i = 0; i < AllocationList::kMaxStreams; ++i)
    absl::StrAppend(&text, i, ",0,1,8,", i, "\n");
  EXPECT_OK(ParseAllocations(text));
  EXPECT_ERROR(ParseAllocations(text + "last,0,1,8,more\n"), kInvalidArgument,
               "limit of 256 streams");
}

}  // namespace
}  // namespace tidegate::tools
