#include "tidegate/tools/replay/snapshot/convert.h"

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/replay/allocation_csv.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::tools {
namespace {

using test::Must;
using Pickles = std::vector<std::string>;

// These write protocol 0, which is text.
std::string Number(std::string_view key, int64_t value) {
  return absl::StrCat("V", key, "\nI", value, "\n");
}
std::string Text(std::string_view key, std::string_view value) {
  return absl::StrCat("V", key, "\nV", value, "\n");
}
std::string List(const Pickles& items) { return "(" + absl::StrJoin(items, "") + "l"; }
std::string Dict(const Pickles& fields) { return "(" + absl::StrJoin(fields, "") + "d"; }

std::string Entry(std::string_view action, int64_t address, int64_t size, int64_t stream = 0) {
  return Dict({Text("action", action), Number("addr", address), Number("size", size),
               Number("stream", stream)});
}

std::string Block(std::string_view state, int64_t size, const std::string& more = "") {
  return Dict({Text("state", state), Number("size", size), more});
}

std::string Segment(int64_t address, int64_t size, const Pickles& blocks) {
  return Dict({Number("address", address), Number("total_size", size), "Vblocks\n" + List(blocks)});
}

std::string Snapshot(const Pickles& histories, const Pickles& segments = {}) {
  return absl::StrCat("(dp0\nVdevice_traces\n", List(histories), "sVsegments\n", List(segments),
                      "s.");
}

// Gives "+0:8@1" where block 0, of 8 bytes, is allocated on stream 1, and "-0" where it is freed.
std::string Operations(const std::string& pickle) {
  std::vector<std::string> words;
  const AllocationList list = Must(FromSnapshot(pickle, std::nullopt));
  words.reserve(list.operations.size());
  for (const auto& [kind, stream, block, size] : list.operations) {
    words.push_back(kind == AllocationList::Operation::Kind::kFree
                        ? absl::StrCat("-", block)
                        : absl::StrCat("+", block, ":", size.count(), "@", stream));
  }
  return absl::StrJoin(words, " ");
}

SnapshotFacts Facts(const std::string& pickle) {
  return Must(FromSnapshot(pickle, std::nullopt)).snapshot.value_or(SnapshotFacts{});
}

TEST(ConvertTest, ABlockLivesUntilItsFreeCompletes) {
  EXPECT_EQ(Operations(Snapshot({List({Entry("alloc", 0, 10, -5), Entry("free_requested", 0, 10),
                                       Entry("alloc", 512, 20, 99), Entry("free_completed", 0, 10),
                                       Entry("alloc", 0, 30, -5)})})),
            "+0:10@0 +1:20@1 -0 +2:30@0 -1 -2");
}

TEST(ConvertTest, BlocksFromBeforeTheHistoryAreLiveFromItsStart) {
  const std::string pickle =
      Snapshot({List({Entry("alloc", 2048, 1), Entry("free_completed", 0, 2),
                      Entry("free_requested", 512, 3)})},
               {Segment(0, 2560,
                        {Block("inactive", 512), Block("active_pending_free", 512),
                         Block("active_allocated", 1024, Number("requested_size", 4)),
                         Block("active_allocated", 512)})});
  EXPECT_EQ(Operations(pickle), "+1:2@0 +2:3@0 +3:4@0 +0:1@0 -1 -0 -2 -3");
  EXPECT_EQ(Facts(pickle).earlier_blocks, 3);
}

TEST(ConvertTest, TwoBlocksAtOneAddressNeverOverlapAcrossAGapInTheHistory) {
  EXPECT_EQ(
      Operations(Snapshot({List({Entry("alloc", 0, 1), Entry("alloc", 0, 2),
                                 Entry("free_completed", 0, 2), Entry("free_completed", 0, 3)})})),
      "+0:1@0 -0 +1:2@0 -1 +2:3@0 -2");
}

TEST(ConvertTest, ReadsTheOldListOfSegments) {
  const std::string history = "Vhistory\n" + List({Dict({Number("real_size", 100)})});
  const std::string pickle =
      List({Segment(0, 1024,
                    {Block("active_allocated", 512, history), Block("active_allocated", 512)})}) +
      ".";
  EXPECT_EQ(Operations(pickle), "+0:100@0 +1:512@0 -0 -1");
  EXPECT_FALSE(Facts(pickle).has_history);
}

TEST(ConvertTest, FindsWhatTheRecordedAllocatorReserved) {
  // It began with 1000, which the history does not show.
  const AllocationList list = Must(ParseAllocations(Snapshot(
      {List({Entry("segment_alloc", 0, 200), Entry("segment_map", 0, 30), Entry("alloc", 0, 1),
             Dict({Text("action", "oom"), Number("size", 9)}), Dict({Text("action", "later")}),
             Entry("segment_unmap", 0, 30), Entry("segment_free", 0, 1000)})},
      {Segment(0, 200, {})})));
  EXPECT_EQ(list.snapshot.value_or(SnapshotFacts{}).peak_reserved, 1230_B);
  EXPECT_EQ(list.failed_allocations, 1);
}

TEST(ConvertTest, TakesOneDevice) {
  const std::string pickle = Snapshot(
      {List({}), List({Entry("alloc", 0, 1)}), List({Entry("alloc", 0, 2), Entry("alloc", 8, 4)})});
  const SnapshotFacts facts = Facts(pickle);
  EXPECT_EQ(facts.device, 2);
  EXPECT_EQ(facts.other_devices, std::vector<size_t>{1});
  EXPECT_EQ(Must(ParseAllocations(pickle, 1)).peak_live, 1_B);
  EXPECT_ERROR(ParseAllocations(pickle, 0), kInvalidArgument,
               "no blocks on device 0, only on 1, 2");
  EXPECT_ERROR(ParseAllocations("id,lower,upper,size\n", 0), kInvalidArgument,
               "only a memory snapshot");
}

TEST(ConvertTest, AnErrorNamesItsPlace) {
  for (const auto& [pickle, cause] : std::vector<std::pair<std::string, std::string>>{
           {"(dp0\n.", "not a memory snapshot"},
           {Snapshot({List({})}), "_record_memory_history"},
           {Snapshot({"N"}), "device_traces[0]: it is not a list"},
           {Snapshot({List({"N"})}), "entry 0: it is not a dictionary"},
           {Snapshot({List({Entry("alloc", 0, 1), Entry("alloc", 8, -1)})}),
            "device_traces[0]: entry 1: \"size\" is not a whole number"},
           {Snapshot({List({Entry("alloc", 0, INT64_MAX)})}),
            "device 0: size 9223372036854775807 is above the limit"},
           {Snapshot({List({Entry("alloc", 0, 1LL << 50), Entry("alloc", 8, 1)})}),
            "the live blocks pass the limit"},
           {Snapshot({}, {Segment(0, 1, {Dict({})})}),
            "segments[0]: blocks[0]: \"state\" is missing"},
           {Snapshot(Pickles(1025, List({}))), "limit of 1024 devices"}}) {
    EXPECT_ERROR(ParseAllocations(pickle), kInvalidArgument, cause);
  }
}

TEST(ConvertTest, ReferencesCannotMultiplyTheWork) {
  Pickles entries(1000, "g1\n");
  entries[0] = Entry("alloc", 0, 1) + "p1\n";
  Pickles histories(1000, "g2\n");
  histories[0] = List(entries) + "p2\n";
  EXPECT_OK(ParseAllocations(Snapshot({histories[0]})));
  EXPECT_ERROR(ParseAllocations(Snapshot(histories)), kInvalidArgument,
               "repeats lists by reference");
  // A list that holds itself.
  EXPECT_ERROR(ParseAllocations("(lp0\ng0\na."), kInvalidArgument, "not a dictionary");
}

TEST(ConvertTest, SavesATraceAsCsvButNotOverItsSource) {
  const test::ScratchFolder folder;
  const std::string pickle = Snapshot({List(Pickles(20'000, Entry("alloc", 0, 8)))});
  const std::string source = folder.Write("snapshot.pickle", pickle);
  const AllocationList list = Must(ReadAllocations(source));
  ASSERT_OK(SaveAllocations(list, folder.PathOf("trace.csv"), source));
  const AllocationList saved = Must(ReadAllocations(folder.PathOf("trace.csv")));
  EXPECT_EQ(saved.blocks.size(), 20'000);
  EXPECT_EQ(saved.peak_live, 8_B);
  EXPECT_EQ(saved.blocks.back().line, list.blocks.back().line);
  EXPECT_ERROR(SaveAllocations(list, folder.PathOf("./snapshot.pickle"), source), kInvalidArgument,
               "the trace itself");
  EXPECT_EQ(folder.Read("snapshot.pickle"), pickle);
}

TEST(ConvertTest, CsvKeepsEveryStreamThatTouchesABlock) {
  EXPECT_EQ(ToCsv(Must(ParseAllocations("id,lower,upper,size,stream,used_on\na,5,9,8,x,y;z\n"))),
            "id,lower,upper,size,stream,used_on\n0,0,1,8,0,1;2\n");
  EXPECT_EQ(
      ToCsv(Must(ParseAllocations("Action,Pointer,Size,Stream\nallocate,10,8,7\nfree,10,8,9\n"))),
      "id,lower,upper,size,stream,used_on\n0,0,1,8,0,1\n");
}

}  // namespace
}  // namespace tidegate::tools
