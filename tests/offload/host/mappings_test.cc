// Mappings and descriptors do not grow with the number of mapped homes.

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/offload/host/helpers.h"
#include "tidegate/offload/internal/host/free_list.h"
#include "tidegate/tests/offload/files.h"

namespace tidegate::test {
namespace {

using internal::FreeList;
using internal::Interval;

TEST(FreeListTest, TakesTheBestFitAndMergesNeighbours) {
  FreeList list(100);
  EXPECT_TRUE(list.TakeAt({30, 10}));
  EXPECT_TRUE(list.TakeAt({50, 10}));
  EXPECT_FALSE(list.TakeAt({25, 10}));
  EXPECT_EQ(list.WithFreeNeighbours({30, 10}), (Interval{0, 50}));
  EXPECT_EQ(list.Take(8), (Interval{40, 8}));
  EXPECT_EQ(list.Take(41), std::nullopt);
  for (const Interval taken : {Interval{30, 10}, Interval{50, 10}, Interval{40, 8}})
    list.Put(taken);
  EXPECT_EQ(list.Take(100), (Interval{0, 100}));
}

TEST(MappingsTest, ManyHomesShareAFewMappingsAndLeaveNothingOpen) {
  const ScratchFolder folder;
  const std::ptrdiff_t descriptors = CountDescriptors();
  const std::ptrdiff_t mappings = CountMappings();
  MappedHomes homes({2_MiB, folder.path()});
  std::vector<std::shared_ptr<MappedHome>> all(3000);
  for (size_t round = 1; round <= 2; ++round) {
    for (size_t i = 0; i < all.size(); i += round) {
      all[i] = Must(homes.New(Bytes(1 + i * round % 9000), {.tracked = i % 3 == 0}));
      ASSERT_TRUE(all[i]->bytes().back() == std::byte{0});
      all[i]->bytes().back() = static_cast<std::byte>(i);
    }
  }
  EXPECT_LT(CountMappings(), mappings + 60);
  EXPECT_LE(CountDescriptors(), descriptors + 4);
  for (size_t i = 0; i < all.size(); ++i)
    ASSERT_TRUE(all[i]->bytes().back() == static_cast<std::byte>(i));
  all.clear();
  EXPECT_EQ(CountDescriptors(), descriptors);
  EXPECT_EQ(homes.in_memory() + homes.spilled(), 0_B);
}

TEST(MappingsTest, TensorsThatShareAPageOfACheckpointAreWrittenApart) {
  constexpr size_t kCount = 2000;
  constexpr size_t kLength = 700;
  const ScratchFolder folder;
  const std::string original(kCount * kLength, 'o');
  const FileRange file = Must(FileRange::Open(folder.Write("file", original), 0, 0_B));
  const std::ptrdiff_t mappings = CountMappings();
  MappedHomes homes({0_B, folder.path()});
  std::vector<std::shared_ptr<MappedHome>> all(kCount);
  for (size_t i = 0; i < kCount; ++i)
    all[i] = Must(homes.Of({file.file, i * kLength, Bytes(kLength)}));
  EXPECT_LT(CountMappings(), mappings + 60);

  Fill(all[1]->bytes(), 'b');
  Overwrite(*all[0], 'a');
  EXPECT_FALSE(TakeWrites(*all[2]));
  EXPECT_EQ(homes.spilled(), kPage);
  EXPECT_TRUE(IsAll(all[1]->bytes(), 'b'));
  EXPECT_TRUE(IsAll(Must(homes.Of({file.file, 0, 2 * Bytes(kLength)}))->bytes(), 'o'));

  for (const auto& home : all) Overwrite(*home, 'c');
  EXPECT_LT(CountMappings(), mappings + 60);
  for (const auto& home : all) ASSERT_TRUE(IsAll(home->bytes(), 'c'));
  EXPECT_TRUE(folder.Read("file") == original);
}

TEST(MappingsTest, AHomeOutlastsItsFilesNameAndNoticesAChangeInPlace) {
  const ScratchFolder folder;
  const std::string path = folder.Write("a", std::string(3 * kPage.count(), 'o'));
  MappedHomes homes({0_B, folder.path()});
  const auto shown = Must(homes.Of(Must(FileRange::Open(path, 9, kPage))));
  const auto moved = Must(homes.Of(Must(FileRange::Open(path, 2 * kPage.count(), kPage))));
  std::filesystem::rename(path, folder.PathOf("b"));
  EXPECT_OK(MappedHome::CheckAt(shown->bytes().data()));
  Overwrite(*moved, 'm');

  folder.Write("b", "");
  for (const std::byte* address : {&shown->bytes().front(), &shown->bytes().back()})
    EXPECT_ERROR(MappedHome::CheckAt(address), kInvalidArgument, path + ": the file changed");
  EXPECT_ERROR(internal::HomeAccess::Touched(*shown), kInvalidArgument, "the file changed");
  EXPECT_ERROR(shown->ExpectWrites(), kInvalidArgument, "the file changed");
  EXPECT_OK(MappedHome::CheckAt(moved->bytes().data()));
  EXPECT_TRUE(IsAll(moved->bytes(), 'm'));
  EXPECT_OK(MappedHome::CheckAt(nullptr));
  EXPECT_OK(MappedHome::CheckAt(path.data()));
}

TEST(MappingsTest, ExpectedWritesGoStraightToTheSpillFile) {
  const ScratchFolder folder;
  const std::string original(3 * kPage.count(), 'o');
  MappedHomes homes({0_B, folder.path()});
  const auto home =
      Must(homes.Of(Must(FileRange::Open(folder.Write("a", original), 9, 2 * kPage))));
  home->bytes()[0] = std::byte{'a'};
  ASSERT_OK(home->ExpectWrites());
  home->bytes()[1] = std::byte{'a'};
  const std::span pages(home->bytes().data() - 9, original.size());
  if (const auto map = internal::PageMap::Open()) {
    EXPECT_TRUE(Must(map->Scan(pages)).written.empty());
  }
  EXPECT_TRUE(TakeWrites(*home));
  EXPECT_FALSE(TakeWrites(*home));
  EXPECT_TRUE(IsAll(home->bytes().first(2), 'a') && IsAll(home->bytes().subspan(2), 'o'));
  Overwrite(*home, 'b');
  EXPECT_TRUE(folder.Read("a") == original);
}

}  // namespace
}  // namespace tidegate::test
