// Mapped homes, alone and under an offloader on every backend.

#include "tidegate/offload/mapped_home.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <string>
#include <tuple>

#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"

namespace tidegate::test {
namespace {

constexpr Bytes kSize = kLayer - 100_B;

std::string_view TextOf(const MappedHome& home) {
  return {reinterpret_cast<const char*>(home.bytes().data()), home.bytes().size()};
}

// The device, and whether writes are found by comparing.
class MappedHomeTest : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  // One each in memory, in the spill file and in a checkpoint. Room for two at most.
  MappedHomeTest() {
    for (int i = 0; i < 3; ++i) {
      std::string& bytes = model_.expected.emplace_back(RandomBytes(kSize.count(), i));
      if (i < 2) {
        mapped_[i] = Must(homes_.New(kSize, {.contents = BytesOf(bytes)}));
      } else {
        checkpoint_ = model_.folder.Write("checkpoint", "header" + bytes + "more");
        mapped_[i] = Must(homes_.Of(Must(FileRange::Open(checkpoint_, 6, kSize))));
      }
      const std::string name = std::to_string(i);
      model_.AddUnit({.name = name, .reads = {Must(model_->AddStorage(name, mapped_[i]))}});
    }
  }

  void Change(int storage, size_t at, char value) {
    model_.expected[storage][at] = value;
    mapped_[storage]->bytes()[at] = static_cast<std::byte>(value);
  }

  void ExpectHomesAreCurrent() {
    for (int i = 0; i < 3; ++i) EXPECT_TRUE(TextOf(*mapped_[i]) == model_.expected[i]) << i;
  }

  Model model_{std::get<0>(GetParam()), 2 * kLayer, {.cache_files = true}};
  MappedHomes homes_{{kLayer, model_.folder.path(), std::get<1>(GetParam())}};
  std::array<std::shared_ptr<MappedHome>, 3> mapped_;
  std::string checkpoint_;
};

TEST_P(MappedHomeTest, WritesReachTheDeviceAndNeverTheCheckpoint) {
  const std::string original = "header" + model_.expected[2] + "more";
  const std::byte* const address = mapped_[2]->bytes().data();
  EXPECT_EQ(homes_.in_memory(), kLayer);
  EXPECT_EQ(homes_.spilled(), kLayer);
  for (int round = 0; round < 3; ++round) {
    model_.RunAll(2);
    for (int i = 0; i < 3; ++i) Change(i, round * (kSize.count() - 1) / 2, 'a');
    EXPECT_EQ(Must(model_->TakeWrites()), 3);
    ExpectHomesAreCurrent();
  }
  model_.RunAll();
  EXPECT_EQ(homes_.spilled(), 2 * kLayer);
  EXPECT_EQ(mapped_[2]->bytes().data(), address);
  std::ifstream file(checkpoint_);
  EXPECT_TRUE(std::string(std::istreambuf_iterator<char>(file), {}) == original);
}

TEST_P(MappedHomeTest, ReadingMovesNothing) {
  ASSERT_OK(model_.runtime->pool().budget().SetLimit(3 * kLayer));
  model_.RunAll(2);
  const Bytes loaded = model_->stats().loaded;
  ExpectHomesAreCurrent();
  EXPECT_EQ(Must(model_->TakeWrites()), 0);
  model_.RunAll();
  EXPECT_EQ(model_->stats().loaded, loaded);
  EXPECT_EQ(homes_.spilled(), kLayer);
}

TEST_P(MappedHomeTest, AWriteByASystemCallIsFound) {
  model_.RunAll();
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  ASSERT_EQ(write(ends[1], "piped", 5), 5);
  ASSERT_EQ(read(ends[0], mapped_[1]->bytes().data() + 4094, 5), 5);
  for (const int end : ends) close(end);
  model_.expected[1].replace(4094, 5, "piped");
  ASSERT_OK(model_->TakeWrites(std::array{StorageId{1}}));
  model_.RunAll();
}

TEST_P(MappedHomeTest, ChangesOnTheDeviceShowAtHome) {
  const UnitId writer = model_.AddUnit({.name = "writer", .writes = {StorageId{0}, StorageId{1}}});
  ExpectHomesAreCurrent();
  model_.Run({static_cast<uint32_t>(writer)});
  ASSERT_OK(model_->Flush());
  ExpectHomesAreCurrent();
}

TEST_P(MappedHomeTest, AChangeDuringALeaseShowsInTheNext) {
  const Lease lingering = Must(model_->Acquire(UnitId{1}, model_.stream));
  model_.Work(lingering, UnitId{1}, model_.stream);
  Change(1, 7, 'b');
  ASSERT_OK(model_->TakeWrites());
  model_.Run({1});
}

TEST_P(MappedHomeTest, ACheckpointsHomeIsNotWrittenOnTheDevice) {
  EXPECT_TRUE(absl::IsFailedPrecondition(
      model_->Acquire(UnitId{2}, model_.stream, LeaseAccess::kWrite).status()));
  EXPECT_TRUE(absl::IsFailedPrecondition(model_->Write(StorageId{2}, BytesOf(model_.expected[0]))));
}

INSTANTIATE_TEST_SUITE_P(Backends, MappedHomeTest,
                         testing::Combine(testing::Values("host", "sim", "stand_in"),
                                          testing::Bool()));

TEST(MappedHomesTest, RoomIsUsedAgainAsZeros) {
  const ScratchFolder folder;
  for (const Bytes limit : {0_B, kLayer}) {
    MappedHomes homes({limit, folder.path()});
    for (int round = 0; round < 3; ++round) {
      const auto home = Must(homes.New(kSize, {.tracked = false}));
      EXPECT_EQ(TextOf(*home).find_first_not_of('\0'), std::string::npos);
      std::ranges::fill(home->bytes(), std::byte{'c'});
      home->Trim();
      EXPECT_EQ(TextOf(*home).find_first_not_of('c'), std::string::npos);
      EXPECT_EQ(homes.in_memory(), limit);
    }
    EXPECT_EQ(homes.in_memory() + homes.spilled(), 0_B);
  }
}

TEST(MappedHomesTest, BadRequestsAreRefused) {
  Model model("host", Bytes::Unlimited());
  MappedHomes homes({.spill_dir = model.folder.path() + "/missing"});
  EXPECT_TRUE(absl::IsInvalidArgument(homes.New(0_B).status()));
  EXPECT_NE(homes.New(kSize).status().message().find("/missing"), std::string::npos);
  const auto untracked = Must(homes.New(kSize, {.in_memory = true, .tracked = false}));
  EXPECT_TRUE(absl::IsInvalidArgument(model->AddStorage("s", untracked).status()));
}

}  // namespace
}  // namespace tidegate::test
