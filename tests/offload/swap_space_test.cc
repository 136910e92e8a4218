#include "tidegate/offload/swap_space.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>
#include <tuple>

#include "gtest/gtest.h"
#include "tests/offload/offloaded_model.h"
#include "tidegate/tests/support/gate.h"

namespace tidegate::test {
namespace {

// The parameters are the backend, and whether homes are in memory.
class SwapSpaceTest : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  Allocation Filled(char value, Bytes size = kLayer) {
    const Allocation memory = Must(model_.runtime->pool().Allocate(size, model_.stream));
    EXPECT_OK(model_.runtime->backend().Fill(model_.stream.handle(), memory.data(),
                                             static_cast<std::byte>(value), size));
    return memory;
  }

  SwapCopy CopyOf(const Allocation& memory, Bytes offset = 0_B) const {
    return {offset, {memory.data(), memory.size().count()}, false, {model_.stream}};
  }

  void Store(const SwapSlot& slot, char value, Bytes offset = 0_B, Bytes size = kLayer) {
    const Allocation memory = Filled(value, size);
    ASSERT_OK(slot.Store(CopyOf(memory, offset)));
    ASSERT_OK(slot.Wait(std::nullopt));
    ASSERT_OK(model_.runtime->pool().Free(memory));
  }

  std::string Contents(const SwapSlot& slot) {
    const Allocation memory = Filled('?');
    std::string contents(kLayer.count(), '?');
    EXPECT_OK(slot.Load(CopyOf(memory)));
    EXPECT_OK(slot.Wait(model_.stream));
    EXPECT_OK(model_.runtime->sync().HostWait(model_.stream));
    EXPECT_OK(model_.runtime->backend().Copy(model_.stream.handle(), contents.data(), memory.data(),
                                             kLayer));
    EXPECT_OK(model_.runtime->sync().HostWait(model_.stream));
    EXPECT_OK(model_.runtime->pool().Free(memory));
    return contents;
  }

  bool in_memory() const { return std::get<1>(GetParam()); }

  Model model_{std::get<0>(GetParam()), 4 * kLayer};
  SwapSpace space_ = Must(SwapSpace::Create(
      *model_.runtime, MappedHomes({.memory_limit = in_memory() ? 64_MiB : 0_B})));
  const SwapSlot slot_ = Must(space_.NewSlot("activation", kLayer));
};

INSTANTIATE_TEST_SUITE_P(On, SwapSpaceTest,
                         testing::Combine(testing::Values("host", "stand_in"), testing::Bool()));

TEST_P(SwapSpaceTest, AStoreFollowsTheStreamAndALoadFollowsTheStore) {
  Gate gate(model_.runtime->backend(), model_.stream.handle());
  const Allocation memory = Filled('a');
  ASSERT_OK(slot_.Store(CopyOf(memory)));
  gate.Open();
  EXPECT_TRUE(Contents(slot_) == std::string(kLayer.count(), 'a'));
  EXPECT_EQ(space_.stats().spilled, in_memory() ? 0_B : kLayer);
  ASSERT_OK(model_.runtime->pool().Free(memory));
}

TEST_P(SwapSpaceTest, APartIsStoredAlone) {
  Store(slot_, 'a');
  Store(slot_, 'b', 4_KiB, 5_B);
  EXPECT_TRUE(Contents(slot_) == std::string(kLayer.count(), 'a').replace(4096, 5, "bbbbb"));
}

TEST_P(SwapSpaceTest, MisuseIsRefused) {
  const Allocation memory = Filled('a', 4_KiB);
  EXPECT_ERROR(slot_.Load(CopyOf(memory)), kFailedPrecondition, "has never been stored");
  EXPECT_ERROR(slot_.Store(CopyOf(memory)), kFailedPrecondition, "must first be stored whole");
  EXPECT_ERROR(slot_.Store(CopyOf(memory, kLayer)), kOutOfRange, "activation");
  EXPECT_ERROR(space_.NewSlot("empty", 0_B), kInvalidArgument, "zero");
  ASSERT_OK(model_.runtime->pool().Free(memory));
}

TEST_P(SwapSpaceTest, HomesAreReusedAndDoNotPileUpWhenSizesChange) {
  for (Bytes size = 8_KiB; size <= kLayer; size += 4_KiB)
    Store(Must(space_.NewSlot("activation", size)), 'a', 0_B, size);
  EXPECT_LE(space_.stats().spilled, kLayer + kLayer / 4);
  space_.Trim();
  EXPECT_EQ(space_.stats().spilled, 0_B);
}

TEST_P(SwapSpaceTest, WritesAtTheHomesAddressAreTaken) {
  EXPECT_EQ(slot_.address(), nullptr);
  Store(slot_, 'a');
  ASSERT_EQ(slot_.address() != nullptr, model_.runtime->device_info().host_accessible);
  EXPECT_FALSE(Must(slot_.TakeWrites()));
  if (slot_.address() == nullptr) return;
  slot_.address()[1] = std::byte{'b'};
  EXPECT_TRUE(Must(slot_.TakeWrites()));
  EXPECT_EQ(Contents(slot_).substr(0, 3), "aba");
  // A write that was never taken does not hide a later store.
  slot_.address()[1] = std::byte{'c'};
  Store(slot_, 'd');
  EXPECT_EQ(slot_.address()[1], std::byte{'d'});
}

}  // namespace
}  // namespace tidegate::test
