// Reads back what SnapshotOf() writes. tests/python/test_snapshot.py gives it to PyTorch.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tidegate/device/trace/internal/snapshot.h"
#include "tidegate/tests/support/status_matchers.h"
#include "tidegate/tools/replay/allocation_csv.h"
#include "tidegate/tools/replay/allocation_file.h"
#include "tidegate/tools/replay/snapshot/pickle.h"

namespace tidegate::tools {
namespace {

using internal::MemoryEvent;
using internal::SnapshotOf;
using test::Must;
using Events = std::vector<MemoryEvent>;
using Value = Pickle::Value;
using enum MemoryEvent::What;

MemoryEvent Event(MemoryEvent::What what, uintptr_t address, uint64_t size,
                  std::optional<int> device = 0) {
  return {.what = what, .device = device, .address = address, .size = Bytes(size)};
}

class Written {
 public:
  explicit Written(const Events& events)
      : bytes_(SnapshotOf(events)), pickle_(Must(Pickle::Read(bytes_, {.keys = kKeys}))) {}

  // "0@16: 8 inactive" is a segment of device 0, at 16, with one block.
  std::string Segments() const {
    std::string text;
    for (const Value segment : List(pickle_.root(), "segments")) {
      absl::StrAppend(&text, At(segment, "device").bits, "@", At(segment, "address").bits, ":");
      for (const Value block : List(segment, "blocks")) {
        absl::StrAppend(&text, " ", At(block, "size").bits, " ", pickle_.Text(At(block, "state")));
      }
      text += "\n";
    }
    return text;
  }

  // Of each entry of device 0.
  std::vector<std::string> Frames() const {
    std::vector<std::string> all;
    for (const Value entry : pickle_.Items(List(pickle_.root(), "device_traces").front())) {
      std::string& text = all.emplace_back();
      for (const Value frame : List(entry, "frames")) {
        absl::StrAppend(&text, At(frame, "line").bits, ":", pickle_.Text(At(frame, "name")), ";");
      }
    }
    return all;
  }

 private:
  static constexpr auto kKeys =
      std::to_array<std::string_view>({"segments", "device", "address", "blocks", "size", "state",
                                       "device_traces", "frames", "line", "name"});

  Value At(Value dict, std::string_view key) const {
    return pickle_.Find(dict, key).value_or(Value{});
  }
  std::span<const Value> List(Value dict, std::string_view key) const {
    return pickle_.Items(At(dict, key));
  }

  std::string bytes_;
  Pickle pickle_;
};

TEST(RoundTripTest, MappedGranulesJoinAndSplitButPiecesStayApart) {
  EXPECT_EQ(Written({Event(kMapped, 0, 10), Event(kMapped, 20, 20), Event(kMapped, 10, 10),
                     Event(kUnmapped, 25, 5), Event(kSegmentAllocated, 40, 10),
                     Event(kSegmentAllocated, 50, 10), Event(kSegmentAllocated, 60, 10),
                     Event(kSegmentFreed, 60, 10)})
                .Segments(),
            "0@0: 25 inactive\n0@30: 10 inactive\n0@40: 10 inactive\n0@50: 10 inactive\n");
}

TEST(RoundTripTest, BlocksFillTheirSegmentAndAPendingFreeShows) {
  EXPECT_EQ(
      Written({Event(kMapped, 0, 100), Event(kAllocated, 0, 10), Event(kAllocated, 10, 20),
               Event(kAllocated, 50, 30), Event(kFreeRequested, 0, 10),
               Event(kFreeRequested, 10, 20), Event(kFreeCompleted, 0, 10)})
          .Segments(),
      "0@0: 10 inactive 20 active_pending_free 20 inactive 30 active_allocated 20 inactive\n");
}

TEST(RoundTripTest, ThePinnedArenaComesAfterTheDevices) {
  const uintptr_t high = UINTPTR_MAX - 99;
  EXPECT_EQ(Written({Event(kMapped, high, 8, std::nullopt), Event(kMapped, 0, 8, 1)}).Segments(),
            absl::StrCat("1@0: 8 inactive\n2@", high, ": 8 inactive\n"));
  EXPECT_EQ(Written({}).Frames().size(), 0);
}

TEST(RoundTripTest, AnArenaBlockIsInOneSegmentHoweverItIsPinned) {
  const MemoryEvent block = Event(kAllocated, 0, 50, std::nullopt);
  const auto pin = [](uintptr_t address) {
    return Event(kSegmentAllocated, address, 25, std::nullopt);
  };
  for (const Events& events :
       {Events{block}, {pin(0), pin(25), block}, {pin(10), block}, {block, pin(25)}}) {
    EXPECT_EQ(Written(events).Segments(), "1@0: 50 active_allocated\n");
  }
}

TEST(RoundTripTest, LabelsStayText) {
  Events events(3, Event(kFreeRequested, 0, 1));
  events[0].label = "<b>\"caf\u00e9\"</b>'";
  events[1].label = "a\n\x1b\xff\xed\xa0\x80";
  events[2].where = std::source_location::current();
  EXPECT_EQ(Written(events).Frames(),
            (std::vector<std::string>{
                "0:<b>\"caf\u00e9\"</b>';", R"(0:a\x0a\x1b\xff\xed\xa0\x80;)",
                absl::StrCat(events[2].where.line(), ":", events[2].where.function_name(), ";")}));
}

TEST(RoundTripTest, ManyLabelsEachKeepTheirOwnFrames) {
  std::vector<std::string> labels(600);
  std::vector<std::string> frames;
  Events events;
  for (size_t i = 0; i < labels.size(); ++i) {
    labels[i] = absl::StrCat(i % 300);
    events.push_back({.device = 0, .label = labels[i]});
    frames.push_back("0:" + labels[i] + ";");
  }
  EXPECT_EQ(Written(events).Frames(), frames);
}

TEST(RoundTripTest, ReplayReadsOurSnapshotAndLeavesThePinnedArenaOut) {
  Events events = {Event(kMapped, 0, 4096), Event(kAllocated, 0, 300), Event(kAllocated, 512, 70),
                   Event(kFreeRequested, 0, 300), Event(kFreeCompleted, 0, 300)};
  events[2].stream = 2;
  for (const uintptr_t address : {0, 1, 2})
    events.push_back(Event(kAllocated, address, 1, std::nullopt));
  const AllocationList list = Must(ParseAllocations(SnapshotOf(events)));
  EXPECT_EQ(ToCsv(list), "id,lower,upper,size,stream,used_on\n0,0,2,300,0,\n1,1,3,70,1,\n");
  EXPECT_EQ(list.snapshot.value_or(SnapshotFacts{}).peak_reserved, 4096_B);
}

}  // namespace
}  // namespace tidegate::tools
