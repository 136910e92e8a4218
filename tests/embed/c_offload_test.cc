// Storages that come and go, through the C interface.

#include <string>

#include "gtest/gtest.h"
#include "tests/embed/c_api_fixture.h"

namespace tidegate::test {
namespace {

class COffloadTest : public CApiTest {
 protected:
  COffloadTest() { EXPECT_TG_OK(tg_offloader_open(runtime_, nullptr, &offloader_)); }
  ~COffloadTest() override {
    LetGo();
    EXPECT_TG_OK(tg_offloader_close(offloader_));
  }

  std::string Contents(tg_storage storage, size_t size) {
    std::string bytes(size, '?');
    EXPECT_TG_OK(tg_offloader_read(offloader_, storage, bytes.data(), size));
    return bytes;
  }

  tg_offloader* offloader_ = nullptr;
};

TEST_F(COffloadTest, ABlockIsAdoptedSentHomeChangedInPartAndRemoved) {
  void* const block = Allocate(8, a_);
  tg_storage whole = 0;
  EXPECT_TG_ERROR(tg_offloader_adopt(offloader_, "a", block, 9, a_, nullptr, nullptr, &whole),
                  TG_INVALID_ARGUMENT, "8 bytes, not 9");
  Hold(a_);
  EXPECT_TG_OK(tg_fill(runtime_, a_, block, 'a', 8));
  EXPECT_TG_OK(tg_offloader_adopt(offloader_, "a", block, 8, a_, nullptr, nullptr, &whole));
  EXPECT_EQ(tg_pool_free(runtime_, block, a_), TG_INVALID_ARGUMENT);
  EXPECT_TG_OK(tg_offloader_send_home(offloader_, whole));
  EXPECT_EQ(PoolStats().live, 0);
  LetGo();

  tg_storage part = 0;
  tg_unit unit = 0;
  EXPECT_TG_OK(tg_offloader_add_part(offloader_, "middle", whole, 2, 3, &part));
  EXPECT_TG_OK(tg_offloader_add_unit(offloader_, "u", nullptr, 0, &part, 1, &unit));
  EXPECT_TG_OK(tg_offloader_hold(offloader_, "u"));
  tg_lease* lease = nullptr;
  void* address = nullptr;
  EXPECT_TG_OK(tg_lease_open(offloader_, unit, b_, TG_READ, &lease));
  EXPECT_TG_OK(tg_lease_address(lease, part, &address));
  EXPECT_TG_OK(tg_fill(runtime_, b_, address, 'b', 3));
  EXPECT_TG_OK(tg_lease_close(lease));
  EXPECT_TG_ERROR(tg_offloader_send_home(offloader_, part), TG_FAILED_PRECONDITION, "is held");
  EXPECT_TG_OK(tg_offloader_remove_hold(offloader_, "u"));

  EXPECT_TG_ERROR(tg_offloader_remove_storage(offloader_, part), TG_FAILED_PRECONDITION, "a unit");
  EXPECT_TG_OK(tg_offloader_remove_unit(offloader_, unit));
  EXPECT_TG_OK(tg_offloader_remove_storage(offloader_, part));
  EXPECT_EQ(Contents(whole, 8), "aabbbaaa");
  EXPECT_TG_OK(tg_offloader_remove_storage(offloader_, whole));
  EXPECT_TG_ERROR(tg_offloader_send_home(offloader_, whole), TG_INVALID_ARGUMENT, "was removed");
}

TEST_F(COffloadTest, AFieldThatTheHomeWouldIgnoreIsRefused) {
  const std::string memory = "memory";
  tg_storage storage = 0;
  tg_storage_info info = {sizeof(info), "s", 2};
  info.memory = memory.data();
  info.offset = 4;
  EXPECT_TG_ERROR(tg_offloader_add_storage(offloader_, &info, &storage), TG_INVALID_ARGUMENT,
                  "need a `path`");
  info.memory = nullptr;
  info.path = "weights.bin";
  info.writable = 1;
  EXPECT_TG_ERROR(tg_offloader_add_storage(offloader_, &info, &storage), TG_INVALID_ARGUMENT,
                  "need `memory`");
}

TEST_F(COffloadTest, LoweringTheBudgetEvictsAndLosesNothing) {
  constexpr size_t kSize = size_t{4} << 20;
  void* const block = Allocate(kSize, a_);
  tg_storage storage = 0;
  EXPECT_TG_OK(tg_fill(runtime_, a_, block, 'a', kSize));
  EXPECT_TG_OK(tg_offloader_adopt(offloader_, "a", block, kSize, a_, nullptr, nullptr, &storage));
  EXPECT_TG_OK(tg_offloader_set_budget(offloader_, kSize / 2));
  EXPECT_EQ(PoolStats().live, 0);
  EXPECT_TRUE(Contents(storage, kSize) == std::string(kSize, 'a'));
}

TEST_F(COffloadTest, ForeignMemoryIsReleasedOnceItHasGoneHomeAndNotAfterAnError) {
  std::string memory = "foreign";
  int releases = 0;
  const tg_callback count = [](void* user) { ++*static_cast<int*>(user); };
  tg_storage storage = 0;
  EXPECT_TG_ERROR(
      tg_offloader_adopt(offloader_, "f", memory.data(), 7, a_, nullptr, nullptr, &storage),
      TG_INVALID_ARGUMENT, "release function");
  EXPECT_TG_ERROR(tg_offloader_adopt(offloader_, "f", nullptr, 7, a_, count, &releases, &storage),
                  TG_INVALID_ARGUMENT, "null address");
  EXPECT_TG_OK(
      tg_offloader_adopt(offloader_, "f", memory.data(), 7, a_, count, &releases, &storage));
  EXPECT_TG_OK(tg_offloader_send_home(offloader_, storage));
  EXPECT_EQ(releases, 0);
  EXPECT_EQ(Contents(storage, 7), "foreign");
  EXPECT_TG_OK(tg_poll(runtime_));
  EXPECT_EQ(releases, 1);
}

TEST_F(CApiTest, ASlotKeepsWhatWasStoredInIt) {
  tg_homes* homes = nullptr;
  tg_swap* swap = nullptr;
  tg_slot* slot = nullptr;
  EXPECT_TG_OK(tg_homes_open(0, nullptr, &homes));
  EXPECT_TG_OK(tg_swap_open(runtime_, homes, &swap));
  EXPECT_TG_OK(tg_homes_close(homes));
  EXPECT_TG_OK(tg_slot_open(swap, "activation", kGranule, nullptr, 0, &slot));
  const tg_slot_copy copy = {sizeof(copy), 0, Allocate(kGranule, a_), kGranule, &a_, 1};
  EXPECT_EQ(tg_slot_load(slot, &copy), TG_FAILED_PRECONDITION);
  EXPECT_EQ(tg_slot_store(slot, nullptr), TG_INVALID_ARGUMENT);

  Hold(a_);
  EXPECT_TG_OK(tg_fill(runtime_, a_, copy.address, 7, kGranule));
  EXPECT_TG_OK(tg_slot_store(slot, &copy));
  int32_t ready = 1;
  EXPECT_TG_OK(tg_slot_query(slot, &ready));
  EXPECT_EQ(ready, 0);
  LetGo();
  EXPECT_TG_OK(tg_slot_wait(slot, &a_));
  EXPECT_TG_OK(tg_fill(runtime_, a_, copy.address, 8, kGranule));
  EXPECT_TG_OK(tg_slot_load(slot, &copy));
  EXPECT_TG_OK(tg_slot_wait(slot, nullptr));
  EXPECT_EQ(static_cast<uint8_t*>(copy.address)[kGranule - 1], 7);

  tg_swap_usage usage = {sizeof(usage)};
  EXPECT_TG_OK(tg_swap_stats(swap, &usage));
  EXPECT_EQ(usage.spilled, kGranule);
  EXPECT_EQ(tg_swap_close(swap), TG_FAILED_PRECONDITION);
  EXPECT_TG_OK(tg_slot_close(slot));
  EXPECT_TG_OK(tg_swap_close(swap));
  EXPECT_TG_OK(tg_pool_free(runtime_, copy.address, a_));
}

}  // namespace
}  // namespace tidegate::test
