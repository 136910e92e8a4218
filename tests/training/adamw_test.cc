#include "tidegate/training/adamw.h"

#include <xmmintrin.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <future>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <thread>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/training/adamw_recorded.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/tests/fake_cuda/fake_cuda.h"
#include "tidegate/tests/support/gate.h"
#include "tidegate/training/kernels/adamw_body.h"

namespace tidegate::test {
namespace {

// Several threads' worth, and no whole number of blocks or vectors.
constexpr size_t kCount = 300'011;
constexpr AdamWStep kSteps[] = {{3e-4, 0.9, 0.95, 1e-8, 0.1, 7, 0.37f},
                                {0.1, 0.2, 0.999, 1e-3, 0, 1, 1}};

template <typename T>
bool SameBits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

struct State {
  friend bool operator==(const State& a, const State& b) {
    return SameBits(a.weights, b.weights) && SameBits(a.gradient, b.gradient) &&
           SameBits(a.first, b.first) && SameBits(a.second, b.second) && a.bf16 == b.bf16;
  }

  AdamWSlice Slice(size_t begin = 0, size_t most = SIZE_MAX) {
    return {&weights[begin], &gradient[begin], &first[begin],
            &second[begin],  &bf16[begin],     std::min(most, weights.size() - begin)};
  }

  std::vector<float> weights, gradient, first, second;
  std::vector<uint16_t> bf16;
};

// Some elements are zero, and some so small that their squares are subnormal.
const State& Start() {
  static const State state = [] {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
    const auto draw = [&](bool squared) {
      constexpr float kScales[] = {1, 1e-3f, 30, 1e-20f, 0, 0.1f, 1};
      std::vector<float> values(kCount);
      for (size_t i = 0; i < kCount; ++i) {
        const float value = std::uniform_real_distribution<float>(-1, 1)(random) * kScales[i % 7];
        values[i] = squared ? value * value : value;
      }
      return values;
    };
    return State{draw(false), draw(false), draw(false), draw(true), std::vector<uint16_t>(kCount)};
  }();
  return state;
}

State Updated(const AdamWStep& step, int threads = 1, size_t slice = kCount) {
  State state = Start();
  const AdamW adamw = Must(AdamW::Create(threads));
  for (size_t i = 0; i < kCount; i += slice) adamw.Update(state.Slice(i, slice), step);
  return state;
}

// The kernel's own arithmetic, one element at a time.
std::vector<double> PlainPartialSums(std::span<const float> values) {
  std::vector<double> sums(AdamW::PartialSums(values.size()));
  internal::SumSquaresBody({values.data(), values.size(), sums.data()}, 0, 1);
  return sums;
}
double Total(const std::vector<double>& sums) {
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

std::vector<float> Wave(int turn) {
  std::vector<float> values(kRecordedAdamW[0].weights.size());
  for (int i = 0; i < std::ssize(values); ++i) {
    values[i] = static_cast<float>(((i * 37 + turn * 11) % 41 - 20) * (turn + 1)) / 64;
  }
  return values;
}

TEST(AdamWTest, MatchesPyTorch) {
  const AdamW adamw = Must(AdamW::Create(1));
  for (const RecordedAdamW& r : kRecordedAdamW) {
    const size_t count = r.weights.size();
    std::vector<float> weights = Wave(0);
    std::vector<float> first(count);
    std::vector<float> second(count);
    for (int step = 1; step <= std::ssize(r.norms); ++step) {
      const std::vector<float> gradient = Wave(step);
      const double norm = std::sqrt(adamw.SumSquares(gradient));
      EXPECT_FLOAT_EQ(norm, r.norms[step - 1]);
      adamw.Update({weights.data(), gradient.data(), first.data(), second.data(), nullptr, count},
                   {0.01 * step, r.beta1, r.beta2, r.epsilon, r.weight_decay, step,
                    ClipFactor(norm, r.max_norm)});
    }
    for (size_t i = 0; i < count; ++i) {
      EXPECT_NEAR(weights[i], r.weights[i], 1e-7) << r.beta1 << " " << i;
      EXPECT_NEAR(first[i], r.first_moment[i], 3e-7) << r.beta1 << " " << i;
      EXPECT_NEAR(second[i], r.second_moment[i], 1e-6 * second[i]) << r.beta1 << " " << i;
    }
  }
}

TEST(AdamWTest, ClipsOnlyAboveTheLimit) {
  EXPECT_EQ(ClipFactor(0, 1), 1);
  EXPECT_EQ(ClipFactor(0.5, 1), 1);
  EXPECT_EQ(ClipFactor(1e9, 0), 1);
  EXPECT_FLOAT_EQ(ClipFactor(3e-6, 1e-6), 0.25f);
}

TEST(AdamWTest, Bf16CopyIsTheNearestEvenValue) {
  State state;
  for (int i = 0; i < 9; ++i) {
    // Two ties, just over a tie, and a NaN that plain rounding would turn into zero.
    for (const uint32_t bits : {0x3f808000U, 0x3f818000U, 0xbf808001U, 0x7fffffffU}) {
      state.weights.push_back(std::bit_cast<float>(bits));
    }
  }
  state.gradient = state.first = state.second = std::vector<float>(state.weights.size());
  state.bf16.resize(state.weights.size());
  Must(AdamW::Create(1)).Update(state.Slice(), {0, 0.9, 0.95, 1e-8, 0, 1});
  constexpr uint16_t kExpected[] = {0x3f80, 0x3f82, 0xbf81, 0x7fff};
  for (size_t i = 0; i < state.bf16.size(); ++i) EXPECT_EQ(state.bf16[i], kExpected[i % 4]) << i;
}

TEST(AdamWTest, SumIsFiniteExactlyWhenAllValuesAre) {
  using Float = std::numeric_limits<float>;
  const AdamW adamw = Must(AdamW::Create(1));
  std::vector<float> values(70, Float::max());
  EXPECT_TRUE(std::isfinite(adamw.SumSquares(values)));
  for (float& value : values) {
    for (const float bad : {-Float::infinity(), Float::quiet_NaN()}) {
      value = bad;
      EXPECT_FALSE(std::isfinite(adamw.SumSquares(values)));
    }
    value = 2;
  }
  EXPECT_EQ(adamw.SumSquares(values), 280);
  EXPECT_EQ(adamw.SumSquares({}), 0);
}

TEST(AdamWTest, SameBitsWithAnyInstructionSetThreadsAndSlices) {
  // Slices of one element are all done by the kernel's body.
  const State expected[] = {Updated(kSteps[0], 1, 1), Updated(kSteps[1], 1, 1)};
  ASSERT_FALSE(expected[0] == Start());
  for (const int64_t target : {HWY_SCALAR, HWY_SSE2, HWY_AVX2, HWY_AVX3}) {
    if (target != HWY_SCALAR && (hwy::SupportedTargets() & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target | HWY_EMU128 | HWY_SCALAR);
    for (const int threads : {1, 2, 5}) {
      for (const size_t slice : {kCount, size_t{140'001}, size_t{37}}) {
        for (const int i : {0, 1}) EXPECT_TRUE(Updated(kSteps[i], threads, slice) == expected[i]);
        const auto values = std::span(Start().gradient).last(slice);
        EXPECT_EQ(Must(AdamW::Create(threads)).SumSquares(values), Total(PlainPartialSums(values)));
      }
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(AdamWTest, IgnoresAndKeepsTheCallersRoundingMode) {
  const State expected = Updated(kSteps[0]);
  const unsigned before = _mm_getcsr();
  const unsigned odd = before | _MM_ROUND_UP | _MM_FLUSH_ZERO_ON;
  _mm_setcsr(odd);
  const State state = Updated(kSteps[0], 2);
  const unsigned after = _mm_getcsr();
  _mm_setcsr(before);
  EXPECT_TRUE(state == expected);
  EXPECT_EQ(after, odd);
}

TEST(AdamWTest, CallersMayShareTheThreads) {
  const AdamW adamw = Must(AdamW::Create(3));
  const double expected = Total(PlainPartialSums(Start().gradient));
  const auto sum_often = [&] {
    for (int i = 0; i < 200; ++i) EXPECT_EQ(adamw.SumSquares(Start().gradient), expected);
  };
  const auto other = std::async(std::launch::async, sum_often);
  sum_often();
  other.wait();
}

TEST(AdamWTest, BadSettingsAreNamed) {
  EXPECT_OK(CheckOptimizer({}));
  EXPECT_OK(CheckOptimizer({"AdamW", 0, 0, 1e-8, 0, 0}));
  EXPECT_ERROR(CheckOptimizer({.name = "sgd"}), kInvalidArgument, "\"sgd\"");
  for (const double bad : {-0.1, std::nan(""), 1e300}) {
    EXPECT_ERROR(CheckOptimizer({.beta1 = bad}), kInvalidArgument, "beta1");
    EXPECT_ERROR(CheckOptimizer({.beta2 = bad}), kInvalidArgument, "beta2");
    EXPECT_ERROR(CheckOptimizer({.epsilon = bad}), kInvalidArgument, "epsilon");
    EXPECT_ERROR(CheckOptimizer({.weight_decay = bad}), kInvalidArgument, "weight_decay");
    EXPECT_ERROR(CheckOptimizer({.gradient_clip = bad}), kInvalidArgument, "gradient_clip");
  }
  EXPECT_ERROR(CheckOptimizer({.beta1 = 1}), kInvalidArgument, "below 1");
  EXPECT_ERROR(CheckOptimizer({.epsilon = 1e-60}), kInvalidArgument, "above 0");
  EXPECT_ERROR(AdamW::Create(-1), kInvalidArgument, "threads is -1");
}

// CUDA is the stand-in, or the driver that TIDEGATE_TEST_DRIVER names.
class AdamWOnDeviceTest : public testing::TestWithParam<bool> {
 protected:
  static std::shared_ptr<Backend> Open() {
    if (!GetParam()) return Must(OpenHostBackend());
    const char* driver = std::getenv("TIDEGATE_TEST_DRIVER");
    return Must(driver != nullptr ? OpenCudaBackend({.library = driver}) : OpenFakeCuda());
  }

  ~AdamWOnDeviceTest() override {
    Finish();
    for (const auto& [address, size] : memory_) EXPECT_OK(backend_->Free(0, address, size));
    EXPECT_OK(backend_->DestroyStream(stream_));
  }

  void Finish() {
    const EventHandle event = Must(backend_->CreateEvent(0));
    EXPECT_OK(backend_->RecordEvent(event, stream_));
    while (!Must(backend_->QueryEvent(event))) std::this_thread::yield();
    EXPECT_OK(backend_->DestroyEvent(event));
  }

  // Aligned to no more than its type.
  template <typename T>
  T* Upload(const std::vector<T>& values) {
    const Bytes size((values.size() + 1) * sizeof(T));
    memory_.emplace_back(Must(backend_->Allocate(0, size)), size);
    T* const copy = reinterpret_cast<T*>(memory_.back().first) + 1;
    EXPECT_OK(backend_->Copy(stream_, copy, values.data(), Bytes(values.size() * sizeof(T))));
    Finish();
    return copy;
  }

  template <typename T>
  std::vector<T> Download(const T* from, size_t count = kCount) {
    std::vector<T> values(count);
    EXPECT_OK(backend_->Copy(stream_, values.data(), from, Bytes(count * sizeof(T))));
    Finish();
    return values;
  }

  const std::shared_ptr<Backend> backend_ = Open();
  const StreamHandle stream_ = Must(backend_->CreateStream(0, "optimizer"));
  std::vector<std::pair<std::byte*, Bytes>> memory_;
};
INSTANTIATE_TEST_SUITE_P(On, AdamWOnDeviceTest, testing::Bool(),
                         [](const auto& info) { return info.param ? "Cuda" : "Host"; });

TEST_P(AdamWOnDeviceTest, GivesTheHostsBitsEvenAfterTheHandleIsGone) {
  for (const AdamWStep& step : kSteps) {
    const State& start = Start();
    const AdamWSlice slice = {Upload(start.weights), Upload(start.gradient), Upload(start.first),
                              Upload(start.second),  Upload(start.bf16),     kCount};
    const std::vector<double> sums = PlainPartialSums(start.gradient);
    double* const device_sums = Upload(std::vector<double>(sums.size(), -1));
    std::optional<AdamW> adamw = Must(AdamW::Create(3));
    ASSERT_OK(adamw->Load(*backend_, 0));

    Gate gate(*backend_, stream_);
    ASSERT_OK(adamw->SumSquares(*backend_, stream_, {slice.gradient, kCount}, device_sums));
    ASSERT_OK(adamw->Update(*backend_, stream_, slice, step));
    EXPECT_OK(adamw->SumSquares(*backend_, stream_, {}, nullptr));
    EXPECT_OK(adamw->Update(*backend_, stream_, {}, step));
    EXPECT_ERROR(adamw->Update(*backend_, stream_, slice, {.step = 0}), kInvalidArgument, "from 1");
    adamw.reset();
    gate.Open();

    const State state = {Download(slice.weights), Download(slice.gradient),
                         Download(slice.first_moment), Download(slice.second_moment),
                         Download(slice.bf16_weights)};
    EXPECT_TRUE(state == Updated(step));
    EXPECT_TRUE(SameBits(Download(device_sums, sums.size()), sums));
  }
}

TEST_P(AdamWOnDeviceTest, ManyTensorsOfAnySizeAndAlignmentHaveTheBitsOfEachAlone) {
  const State& start = Start();
  const AdamWSlice all = {Upload(start.weights), Upload(start.gradient), Upload(start.first),
                          Upload(start.second),  Upload(start.bf16),     kCount};
  const AdamW adamw = Must(AdamW::Create(1));
  State expected = start;
  std::vector<double> sums;
  std::vector<AdamWUpdate> updates;
  std::vector<std::span<const float>> gradients;
  // More than either kernel takes in one launch, and one of them empty.
  for (size_t at = 0, size = 0; at < kCount; at += size, size += 19) {
    const AdamWSlice own = expected.Slice(at, size);
    const AdamWStep& step = kSteps[updates.size() % 2];
    std::ranges::copy(PlainPartialSums({own.gradient, own.count}), std::back_inserter(sums));
    adamw.Update(own, step);
    updates.push_back({{all.weights + at, all.gradient + at, all.first_moment + at,
                        all.second_moment + at, all.bf16_weights + at, own.count},
                       step});
    gradients.emplace_back(all.gradient + at, own.count);
  }
  ASSERT_GT(updates.size(), internal::Batch<internal::SumSquaresParameters>::kMost);
  double* const device_sums = Upload(std::vector<double>(sums.size(), -1));
  ASSERT_OK(adamw.SumSquaresOfEach(*backend_, stream_, gradients, device_sums));
  ASSERT_OK(adamw.Update(*backend_, stream_, updates));

  const State state = {Download(all.weights), Download(all.gradient), Download(all.first_moment),
                       Download(all.second_moment), Download(all.bf16_weights)};
  EXPECT_TRUE(state == expected);
  EXPECT_TRUE(SameBits(Download(device_sums, sums.size()), sums));
}

}  // namespace
}  // namespace tidegate::test
