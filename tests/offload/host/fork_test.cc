// A forked child sees mapped homes as they were at the fork, and cannot change its parent's.

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "gtest/gtest.h"
#include "tests/offload/host/helpers.h"
#include "tidegate/offload/offloader.h"
#include "tidegate/tests/offload/files.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

using internal::HomeAccess;

constexpr Bytes kSize = 3 * kPage;

// Forks at once. The child waits for Finish(), and then runs `check`.
class Child {
 public:
  explicit Child(const std::function<bool()>& check) {
    EXPECT_EQ(pipe(go_.data()), 0);
    pid_ = fork();
    if (pid_ != 0) return;
    // Like a daemon, it keeps none of the descriptors that it inherited.
    dup2(go_[0], STDIN_FILENO);
    for (int descriptor = 3; descriptor < 256; ++descriptor) close(descriptor);
    char go = 0;
    _exit(read(STDIN_FILENO, &go, 1) == 1 && check() ? 0 : 1);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    for (const int end : go_) close(end);
  }

  bool Finish() {
    int status = -1;
    return write(go_[1], "!", 1) == 1 && waitpid(pid_, &status, 0) == pid_ && status == 0;
  }

 private:
  std::array<int, 2> go_{};
  pid_t pid_ = -1;
};

// Whether homes are in memory, whether they are tracked, and whether writes are found by comparing.
class ForkTest : public testing::TestWithParam<std::tuple<bool, bool, bool>> {
 protected:
  std::shared_ptr<MappedHome> NewHome(char value) {
    auto home = Must(homes_->New(kSize, {.tracked = std::get<1>(GetParam())}));
    Overwrite(*home, value);
    return home;
  }
  Bytes Held() const { return homes_->in_memory() + homes_->spilled(); }

  ScratchFolder folder_;
  std::optional<MappedHomes> homes_ = MappedHomes(
      {std::get<0>(GetParam()) ? 64_MiB : 0_B, folder_.path(), std::get<2>(GetParam())});
};

TEST_P(ForkTest, EachChildSeesTheValuesAtItsFork) {
  const auto home = NewHome('a');
  const auto neighbour = NewHome('n');
  Child first([&] { return IsAll(home->bytes(), 'a') && IsAll(neighbour->bytes(), 'n'); });
  Overwrite(*home, 'b');
  Child second([&] { return IsAll(home->bytes(), 'b') && IsAll(neighbour->bytes(), 'n'); });
  Overwrite(*home, 'c');
  Overwrite(*home, 'd');
  EXPECT_EQ(Held(), 4 * kSize);
  EXPECT_TRUE(first.Finish());
  EXPECT_EQ(Held(), 3 * kSize);
  EXPECT_TRUE(second.Finish());
  EXPECT_EQ(Held(), 2 * kSize);
  EXPECT_TRUE(IsAll(home->bytes(), 'd'));
  EXPECT_TRUE(IsAll(neighbour->bytes(), 'n'));
}

TEST_P(ForkTest, AChildOutlivesHomesAndTheirSet) {
  auto home = NewHome('a');
  const std::span<const std::byte> bytes = home->bytes();
  Child child([&] { return IsAll(bytes, 'a'); });
  home = nullptr;
  home = NewHome('b');
  home = nullptr;
  homes_.reset();
  EXPECT_TRUE(child.Finish());
}

TEST_P(ForkTest, AChildChangesNothingOfItsParents) {
  auto home = NewHome('a');
  Child child([&] {
    Fill(home->bytes(), 'x');
    home->Trim();
    const bool kept = home->ExpectWrites().ok() && IsAll(home->bytes(), 'x');
    const bool refused = absl::IsFailedPrecondition(homes_->New(kSize).status()) &&
                         absl::IsFailedPrecondition(HomeAccess::Touched(*home).status());
    home = nullptr;
    homes_.reset();
    return kept && refused;
  });
  EXPECT_TRUE(child.Finish());
  EXPECT_TRUE(IsAll(home->bytes(), 'a'));
  Overwrite(*home, 'b');
  EXPECT_TRUE(IsAll(home->bytes(), 'b'));
  EXPECT_EQ(Held(), kSize);
}

TEST_P(ForkTest, WritesThatWereExpectedStayOutOfTheChild) {
  const auto home = NewHome('a');
  Child early([&] { return IsAll(home->bytes(), 'a'); });
  ASSERT_OK(home->ExpectWrites());
  Fill(home->bytes(), 'b');
  Child late([&] { return IsAll(home->bytes(), 'b'); });
  Overwrite(*home, 'c');
  EXPECT_TRUE(early.Finish());
  EXPECT_TRUE(late.Finish());
  EXPECT_TRUE(IsAll(home->bytes(), 'c'));
}

TEST_P(ForkTest, HomesThatMoveShareMappingsAgain) {
  std::vector<std::shared_ptr<MappedHome>> all(300);
  for (auto& home : all) home = NewHome('a');
  const std::ptrdiff_t before = CountMappings();
  Child child([&] { return IsAll(all.front()->bytes(), 'a') && IsAll(all.back()->bytes(), 'a'); });
  for (const auto& home : all) Overwrite(*home, 'b');
  EXPECT_LT(CountMappings(), before + 30);
  EXPECT_TRUE(child.Finish());
}

INSTANTIATE_TEST_SUITE_P(Kinds, ForkTest,
                         testing::Combine(testing::Bool(), testing::Bool(), testing::Bool()));

TEST(ForkLimitTest, ACopyThatDoesNotFitInMemoryGoesToTheDisk) {
  const ScratchFolder folder;
  MappedHomes homes({kSize, folder.path()});
  const auto home = Must(homes.New(kSize));
  Child child([&] { return IsAll(home->bytes(), 0); });
  Overwrite(*home, 'a');
  EXPECT_EQ(homes.in_memory(), kSize);
  EXPECT_EQ(homes.spilled(), kSize);
  EXPECT_TRUE(child.Finish());
  EXPECT_EQ(homes.in_memory(), 0_B);
}

TEST(ForkTransferTest, PreparingKeepsWritesThatWereNotYetTaken) {
  const ScratchFolder folder;
  for (const bool compare : {false, true}) {
    MappedHomes homes({0_B, folder.path(), compare});
    const auto home = Must(homes.New(kSize));
    Overwrite(*home, 'a');
    EXPECT_FALSE(HomeAccess::NeedsPreparing(*home));
    Child child([&] { return IsAll(home->bytes(), 'a'); });
    Fill(home->bytes().first(5), 'b');
    EXPECT_TRUE(HomeAccess::NeedsPreparing(*home));
    EXPECT_OK(HomeAccess::PrepareForWrite(*home));
    EXPECT_FALSE(HomeAccess::NeedsPreparing(*home));
    EXPECT_TRUE(TakeWrites(*home));
    EXPECT_TRUE(IsAll(home->bytes().first(5), 'b') && IsAll(home->bytes().subspan(5), 'a'));
    EXPECT_TRUE(child.Finish());
  }
}

TEST(ForkTransferTest, WhatTheDeviceWritesLaterStaysOutOfTheChild) {
  const ScratchFolder folder;
  // The home stays on the disk, moves from memory to the disk, or stays in memory.
  for (const Bytes limit : {0_B, kSize, 8 * kSize}) {
    const auto runtime = OpenGpu();
    const Stream stream = Must(runtime->NewStream("compute"));
    MappedHomes homes({limit, folder.path()});
    const auto home = Must(homes.New(kSize));
    Offloader offloader = Must(Offloader::Create(*runtime));
    const StorageId id = Must(offloader.AddStorage("s", home));
    const UnitId unit = Must(offloader.AddUnit({.name = "u", .writes = {id}}));
    std::vector<std::byte> bytes(kSize.count());

    Child first([&] { return IsAll(home->bytes(), 0); });
    Fill(bytes, 'a');
    EXPECT_OK(offloader.Write(id, bytes));
    EXPECT_OK(offloader.Flush());
    Child second([&] { return IsAll(home->bytes(), 'a'); });
    {
      const Lease lease = Must(offloader.Acquire(unit, stream));
      EXPECT_OK(runtime->backend().Fill(stream.handle(), lease.mutable_bytes(id).data(),
                                        std::byte{'b'}, kSize));
    }
    EXPECT_OK(offloader.Park());
    EXPECT_TRUE(IsAll(home->bytes(), 'b'));
    Child third([&] { return IsAll(home->bytes(), 'b'); });
    Fill(home->bytes(), 'c');
    EXPECT_EQ(Must(offloader.TakeWrites()), 1);
    EXPECT_OK(offloader.Read(id, bytes));
    EXPECT_TRUE(IsAll(bytes, 'c'));
    for (Child* child : {&first, &second, &third}) EXPECT_TRUE(child->Finish()) << limit;
  }
}

TEST(ForkTransferTest, AnAllocationWaitsForAHomeThatHasToMove) {
  constexpr Bytes kBudget = 2_MiB;
  const auto runtime = Must(Runtime::Open("host", {.budget = kBudget}));
  const Stream stream = Must(runtime->NewStream("compute"));
  const auto home = Must(MappedHomes({64_MiB}).New(kBudget));
  Offloader offloader = Must(Offloader::Create(*runtime));
  const StorageId id = Must(offloader.AddStorage("s", home));
  const UnitId unit = Must(offloader.AddUnit({.name = "u", .writes = {id}}));
  const auto fill = [&](char value) {
    const Lease lease = Must(offloader.Acquire(unit, stream));
    EXPECT_OK(runtime->backend().Fill(stream.handle(), lease.mutable_bytes(id).data(),
                                      static_cast<std::byte>(value), kBudget));
  };

  // The storage is dirty again while its first write-back stands behind the gate.
  Gate gate(runtime->backend(), stream.handle());
  fill('a');
  ASSERT_OK(offloader.SendHome(id));
  fill('b');
  Child child([] { return true; });
  const auto opener = runtime->pool().budget().AddEvictor([&](Bytes /*wanted*/) {
    gate.Open();
    return 0_B;
  });
  EXPECT_OK(runtime->pool().Free(Must(runtime->pool().Allocate(kBudget, stream))));
  runtime->pool().budget().RemoveEvictor(opener);
  EXPECT_OK(offloader.Flush());
  EXPECT_TRUE(IsAll(home->bytes(), 'b'));
  EXPECT_TRUE(child.Finish());
}

}  // namespace
}  // namespace tidegate::test
