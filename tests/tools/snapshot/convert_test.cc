#include "tidegate/tools/snapshot/convert.h"

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/trace.h"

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

std::string Rows(const std::string& pickle) {
  const std::string csv = Must(ConvertSnapshot(pickle, std::nullopt)).csv;
  return csv.substr(csv.find('\n') + 1);
}

TEST(ConvertTest, ABlockLivesUntilItsFreeCompletes) {
  EXPECT_EQ(Rows(Snapshot({List({Entry("alloc", 0, 10, -5), Entry("free_requested", 0, 10),
                                 Entry("alloc", 512, 20, 99), Entry("free_completed", 0, 10),
                                 Entry("alloc", 0, 30, -5)})})),
            "0,1,3,10,0\n1,2,5,20,1\n2,4,5,30,0\n");
}

TEST(ConvertTest, BlocksFromBeforeTheHistoryAreLiveFromItsStart) {
  const std::string pickle =
      Snapshot({List({Entry("alloc", 2048, 1), Entry("free_completed", 0, 2),
                      Entry("free_requested", 512, 3)})},
               {Segment(0, 2560,
                        {Block("inactive", 512), Block("active_pending_free", 512),
                         Block("active_allocated", 1024, Number("requested_size", 4)),
                         Block("active_allocated", 512)})});
  EXPECT_EQ(Rows(pickle), "0,1,3,1,0\n1,0,2,2,0\n2,0,3,3,0\n3,0,3,4,0\n");
  EXPECT_EQ(Must(ConvertSnapshot(pickle, 0)).facts.earlier_blocks, 3);
}

TEST(ConvertTest, TwoBlocksAtOneAddressNeverOverlapAcrossAGapInTheHistory) {
  EXPECT_EQ(Rows(Snapshot({List({Entry("alloc", 0, 1), Entry("alloc", 0, 2),
                                 Entry("free_completed", 0, 2), Entry("free_completed", 0, 3)})})),
            "0,1,2,1,0\n1,2,3,2,0\n2,3,4,3,0\n");
}

TEST(ConvertTest, ReadsTheOldListOfSegments) {
  const std::string history = "Vhistory\n" + List({Dict({Number("real_size", 100)})});
  const std::string pickle =
      List({Segment(0, 1024,
                    {Block("active_allocated", 512, history), Block("active_allocated", 512)})}) +
      ".";
  EXPECT_EQ(Rows(pickle), "0,0,1,100,0\n1,0,1,512,0\n");
  EXPECT_FALSE(Must(ConvertSnapshot(pickle, 0)).facts.has_history);
}

TEST(ConvertTest, FindsWhatTheRecordedAllocatorReserved) {
  // It began with 1000, which the history does not show.
  const Trace trace = Must(ParseTrace(Snapshot(
      {List({Entry("segment_alloc", 0, 200), Entry("segment_map", 0, 30), Entry("alloc", 0, 1),
             Dict({Text("action", "oom"), Number("size", 9)}), Dict({Text("action", "later")}),
             Entry("segment_unmap", 0, 30), Entry("segment_free", 0, 1000)})},
      {Segment(0, 200, {})})));
  EXPECT_EQ(trace.snapshot.value_or(SnapshotFacts{}).peak_reserved, 1230_B);
  EXPECT_EQ(trace.failed_allocations, 1);
}

TEST(ConvertTest, TakesOneDevice) {
  const std::string pickle = Snapshot(
      {List({}), List({Entry("alloc", 0, 1)}), List({Entry("alloc", 0, 2), Entry("alloc", 8, 4)})});
  const SnapshotFacts facts = Must(ConvertSnapshot(pickle, std::nullopt)).facts;
  EXPECT_EQ(facts.device, 2);
  EXPECT_EQ(facts.other_devices, std::vector<size_t>{1});
  EXPECT_EQ(Must(ParseTrace(pickle, 1)).peak_live, 1_B);
  EXPECT_ERROR(ParseTrace(pickle, 0), kInvalidArgument, "no blocks on device 0, only on 1, 2");
  EXPECT_ERROR(ParseTrace("id,lower,upper,size\n", 0), kInvalidArgument, "only a memory snapshot");
}

TEST(ConvertTest, AnErrorNamesItsPlace) {
  for (const auto& [pickle, cause] : std::vector<std::pair<std::string, std::string>>{
           {"(dp0\n.", "not a memory snapshot"},
           {Snapshot({List({})}), "_record_memory_history"},
           {Snapshot({"N"}), "device_traces[0]: it is not a list"},
           {Snapshot({List({"N"})}), "entry 0: it is not a dictionary"},
           {Snapshot({List({Entry("alloc", 0, 1), Entry("alloc", 8, -1)})}),
            "device_traces[0]: entry 1: \"size\" is not a whole number"},
           {Snapshot({List({Entry("alloc", 0, INT64_MAX)})}), "above the limit"},
           {Snapshot({}, {Segment(0, 1, {Dict({})})}),
            "segments[0]: blocks[0]: \"state\" is missing"},
           {Snapshot(Pickles(1025, List({}))), "limit of 1024 devices"}}) {
    EXPECT_ERROR(ParseTrace(pickle), kInvalidArgument, cause);
  }
}

TEST(ConvertTest, ReferencesCannotMultiplyTheWork) {
  Pickles entries(1000, "g1\n");
  entries[0] = Entry("alloc", 0, 1) + "p1\n";
  Pickles histories(1000, "g2\n");
  histories[0] = List(entries) + "p2\n";
  EXPECT_OK(ParseTrace(Snapshot({histories[0]})));
  EXPECT_ERROR(ParseTrace(Snapshot(histories)), kInvalidArgument, "repeats lists by reference");
  // A list that holds itself.
  EXPECT_ERROR(ParseTrace("(lp0\ng0\na."), kInvalidArgument, "not a dictionary");
}

TEST(ConvertTest, SavesATraceAsCsvButNotOverItsSource) {
  const test::ScratchFolder folder;
  const std::string pickle = Snapshot({List(Pickles(20'000, Entry("alloc", 0, 8)))});
  const std::string source = folder.Write("snapshot.pickle", pickle);
  const Trace trace = Must(ReadTrace(source));
  ASSERT_OK(SaveTrace(trace, folder.PathOf("trace.csv"), source));
  const Trace saved = Must(ReadTrace(folder.PathOf("trace.csv")));
  EXPECT_EQ(saved.blocks.size(), 20'000);
  EXPECT_EQ(saved.peak_live, 8_B);
  EXPECT_EQ(saved.blocks.back().line, trace.blocks.back().line);
  EXPECT_ERROR(SaveTrace(trace, folder.PathOf("./snapshot.pickle"), source), kInvalidArgument,
               "the trace itself");
  EXPECT_EQ(folder.Read("snapshot.pickle"), pickle);
}

TEST(ConvertTest, CsvKeepsEveryStreamThatTouchesABlock) {
  EXPECT_EQ(TraceAsCsv(Must(ParseTrace("id,lower,upper,size,stream,used_on\na,5,9,8,x,y;z\n"))),
            "id,lower,upper,size,stream,used_on\n0,0,1,8,0,1;2\n");
  EXPECT_EQ(
      TraceAsCsv(Must(ParseTrace("Action,Pointer,Size,Stream\nallocate,10,8,7\nfree,10,8,9\n"))),
      "id,lower,upper,size,stream,used_on\n0,0,1,8,0,1\n");
}

}  // namespace
}  // namespace tidegate::tools
