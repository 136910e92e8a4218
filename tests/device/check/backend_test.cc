// The checker by itself, over a backend that does nothing.

#include <algorithm>
#include <array>
#include <bitset>
#include <memory>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tidegate/device/check/checker.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/device/conformance.h"
#include "tidegate/tests/support/status_matchers.h"

namespace tidegate::test {
namespace {

using Kind = Race::Kind;
using What = Annotation::What;

auto Subjects() {
  const auto open = []() -> absl::StatusOr<std::shared_ptr<Backend>> {
    return Checker::Create(Must(OpenHostBackend({.devices = 2})),
                           {.on_race = [](const Race& race) { ADD_FAILURE() << race.message; }});
  };
  return testing::Values(Subject{.name = "OverHost", .open = open});
}

INSTANTIATE_TEST_SUITE_P(Checker, BackendTest, Subjects(), testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Checker, GatedBackendTest, Subjects(), testing::PrintToStringParamName());

class Inert final : public ForwardingBackend {
 public:
  Inert() : ForwardingBackend(Must(OpenHostBackend())) {}

  absl::StatusOr<StreamHandle> CreateStream(int /*device*/, std::string_view /*name*/) override {
    return StreamHandle{reinterpret_cast<void*>(++handles)};
  }
  absl::StatusOr<StreamInfo> DescribeStream(StreamHandle /*stream*/) override { return info; }
  absl::StatusOr<bool> QueryEvent(EventHandle /*event*/) override { return complete; }

  uintptr_t handles = 0;
  StreamInfo info;
  bool complete = true;
  absl::Status result;

 protected:
  absl::Status Around(Call /*call*/, absl::FunctionRef<absl::Status()> /*forward*/) override {
    return result;
  }
};

class CheckerTest : public testing::Test {
 protected:
  static std::byte* At(uintptr_t offset) { return reinterpret_cast<std::byte*>(4096 + offset); }
  static constexpr StreamHandle kForeign = {};

  absl::Status Write(StreamHandle stream, uintptr_t offset = 0) {
    return checker->Fill(stream, At(offset), std::byte{0}, 16_B);
  }
  void Finish(StreamHandle stream) {
    ASSERT_OK(checker->RecordEvent(event, stream));
    ASSERT_OK(checker->QueryEvent(event));
  }

  std::vector<Race> races;
  const std::shared_ptr<Inert> inert = std::make_shared<Inert>();
  const std::shared_ptr<Checker> checker =
      Checker::Create(inert, {.on_race = [this](const Race& race) { races.push_back(race); }});
  const StreamHandle a = Must(checker->CreateStream(0, "a"));
  const StreamHandle b = Must(checker->CreateStream(0, "b"));
  const EventHandle event = {&races};
};

// The model keeps every access, and for each stream the set of those that it follows.
TEST_F(CheckerTest, FindsTheFirstRaceExactlyWhenAPlainModelDoes) {
  constexpr size_t kSteps = 64;
  constexpr size_t kStreams = 3;
  using Set = std::bitset<kSteps>;
  struct Access {
    size_t step, begin, end;
    bool write;
  };
  std::seed_seq seed = {1};
  std::mt19937 random(seed);
  int racy = 0;
  for (int program = 0; program < 2000; ++program) {
    const auto subject = Checker::Create(inert, {.on_race = nullptr});
    std::array<StreamHandle, kStreams> streams;
    for (StreamHandle& stream : streams) stream = Must(subject->CreateStream(0, ""));
    std::array<Set, kStreams + 1> follows;  // The last is the host, which everything follows.
    std::array<Set, 2> recorded;
    std::vector<Access> accesses;
    bool expected = false;
    for (size_t step = 0; step < kSteps && !expected; ++step) {
      const size_t s = random() % kStreams;
      const size_t t = random() % kStreams;
      Set& record = recorded[random() % 2];
      const EventHandle via = {&record};
      const uint64_t choice = random() % 10;
      if (choice < 2) {
        ASSERT_OK(subject->RecordEvent(via, streams[s]));
        record = follows[s];
      } else if (choice < 4) {
        ASSERT_OK(subject->WaitEvent(streams[s], via));
        follows[s] |= record;
      } else if (choice < 6) {
        ASSERT_OK(subject->Link(streams[s], via, streams[t]));
        follows[t] |= record = follows[s];
      } else if (choice < 7) {
        inert->complete = random() % 2 == 0;
        if (Must(subject->QueryEvent(via))) follows[kStreams] |= record;
      } else {
        const size_t begin = random() % 12;
        const Access access = {step, begin, begin + 1 + (random() % 6), random() % 2 == 0};
        const bool on_host = random() % 8 == 0;
        const Set known = follows[kStreams] | (on_host ? Set() : follows[s]);
        expected = std::ranges::any_of(accesses, [&](const Access& old) {
          return old.begin < access.end && begin < old.end && (old.write || access.write) &&
                 !known[old.step];
        });
        subject->Annotate({access.write ? What::kWrite : What::kRead, At(begin),
                           Bytes(access.end - begin),
                           on_host ? std::nullopt : std::optional(streams[s])});
        follows[on_host ? kStreams : s].set(step);
        accesses.push_back(access);
      }
      ASSERT_EQ(subject->races(), expected ? 1 : 0) << "program " << program << ", step " << step;
    }
    racy += expected ? 1 : 0;
  }
  EXPECT_GT(racy, 500);
  EXPECT_LT(racy, 2000);
}

TEST_F(CheckerTest, CallsThatFailHaveNoEffect) {
  ASSERT_OK(Write(a));
  ASSERT_OK(checker->RecordEvent(event, a));
  inert->result = absl::InternalError("refused");
  EXPECT_FALSE(checker->WaitEvent(b, event).ok());
  EXPECT_FALSE(Write(b).ok());
  EXPECT_TRUE(races.empty());
  inert->result = absl::OkStatus();
  ASSERT_OK(checker->Copy(b, At(100), At(15), 1_B));
  ASSERT_EQ(races.size(), 1);
  EXPECT_EQ(races[0].later.address, At(15));
  EXPECT_EQ(races[0].later.size, 1_B);
}

TEST_F(CheckerTest, GivingMemoryBackNeedsCompletion) {
  for (const uintptr_t offset : {0, 16, 32}) ASSERT_OK(Write(a, offset));
  ASSERT_OK(checker->DestroyStream(a));
  ASSERT_OK(checker->Free(0, At(0), 16_B));
  ASSERT_OK(checker->Unmap(0, At(16), 16_B));
  ASSERT_OK(checker->Unpin(At(32), 16_B));
  ASSERT_EQ(races.size(), 3);
  for (const Race& race : races) {
    EXPECT_EQ(race.kind, Kind::kBeforeCompletion);
    EXPECT_EQ(race.earlier.stream, "a");
    EXPECT_EQ(race.later.what, What::kRelease);
  }
}

TEST_F(CheckerTest, UnmappedMemoryIsOutOfBoundsUntilItIsMappedAgain) {
  ASSERT_OK(checker->Unmap(0, At(0), 64_B));
  ASSERT_OK(checker->Map(0, At(32), 32_B));
  ASSERT_OK(Write(a, 32));
  EXPECT_TRUE(races.empty());
  ASSERT_OK(Write(a, 17));
  ASSERT_EQ(races.size(), 1);
  EXPECT_EQ(races[0].kind, Kind::kUseAfterFree);
}

TEST_F(CheckerTest, OneHandleMayStandForSeveralStreams) {
  inert->info = {.id = 1, .thread_relative = true};
  ASSERT_OK(Write(kForeign));
  ASSERT_OK(Write(kForeign));
  EXPECT_EQ(races.size(), 0);
  inert->info.id = 2;
  ASSERT_OK(Write(kForeign));
  EXPECT_EQ(races.size(), 1);

  // And a handle that is used again, which an import finds out.
  for (const uint64_t id : {3, 4}) {
    inert->info = {.id = id};
    ASSERT_OK(checker->DescribeStream(kForeign));
    ASSERT_OK(Write(kForeign, 100));
  }
  EXPECT_EQ(races.size(), 2);
}

TEST_F(CheckerTest, ForgetsWhatIsCompleteAndKeepsWhatIsNot) {
  inert->info.id = 1;
  ASSERT_OK(Write(kForeign));
  uint64_t most = 0;
  for (uintptr_t i = 1; i <= 100'000; ++i) {
    const StreamHandle own = Must(checker->CreateStream(0, "own"));
    const StreamHandle foreign = {At(i << 32)};
    inert->info.id = i + 1;
    ASSERT_OK(Write(own, i * 32));
    ASSERT_OK(checker->Link(own, event, foreign));
    ASSERT_OK(checker->DestroyStream(own));
    ASSERT_OK(Write(foreign, i * 32));
    ASSERT_OK(checker->Link(foreign, event, a));
    Finish(a);
    most = std::max(most, checker->tracked());
  }
  EXPECT_LT(most, 1200);
  EXPECT_TRUE(races.empty());
  ASSERT_OK(Write(b));
  EXPECT_EQ(races.size(), 1);
}

}  // namespace
}  // namespace tidegate::test
