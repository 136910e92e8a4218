// Casts on the host, beside memcpy.

#include <algorithm>
#include <cstring>
#include <random>
#include <span>
#include <vector>

#include "tidegate/bench/support.h"
#include "tidegate/memory/cast.h"

namespace tidegate::bench {
namespace {

// `of_memcpy` is the time that memcpy takes for the wider buffer, 256 MiB, over the cast's. The two
// take turns on the same memory, and each turn gives a ratio.
void BM_Cast(benchmark::State& state, Dtype from_dtype, Dtype to_dtype) {
  constexpr size_t kSize = (256_MiB).count();
  const size_t count = kSize * 8 / std::max(BitWidth(from_dtype), BitWidth(to_dtype));
  std::vector<uint64_t> from(kSize / sizeof(uint64_t));
  std::vector<std::byte> to(kSize);
  // Random bits include subnormals and NaNs, on which a cast could be slow.
  std::ranges::generate(from, std::mt19937_64(std::random_device()()));

  std::vector<double> ratios;
  while (state.KeepRunning()) {
    const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
    std::memcpy(to.data(), from.data(), kSize);
    benchmark::DoNotOptimize(to.data());
    benchmark::ClobberMemory();
    const double copied = Seconds(CLOCK_THREAD_CPUTIME_ID);
    Must(Cast(to_dtype, std::span(to).first(count * BitWidth(to_dtype) / 8), from_dtype,
              std::as_bytes(std::span(from)).first(count * BitWidth(from_dtype) / 8)));
    const double seconds = Seconds(CLOCK_THREAD_CPUTIME_ID) - copied;
    ratios.push_back((copied - start) / seconds);
    state.SetIterationTime(seconds);
  }
  state.counters["of_memcpy"] = Median(ratios);
}

void Turns(benchmark::Benchmark* cast) {
  cast->Iterations(15)->UseManualTime()->Unit(benchmark::kMillisecond);
}
BENCHMARK_CAPTURE(BM_Cast, f32_to_f16, Dtype::kF32, Dtype::kF16)->Apply(Turns);
BENCHMARK_CAPTURE(BM_Cast, f32_to_bf16, Dtype::kF32, Dtype::kBf16)->Apply(Turns);
BENCHMARK_CAPTURE(BM_Cast, f16_to_f32, Dtype::kF16, Dtype::kF32)->Apply(Turns);
BENCHMARK_CAPTURE(BM_Cast, f16_to_bf16, Dtype::kF16, Dtype::kBf16)->Apply(Turns);
BENCHMARK_CAPTURE(BM_Cast, bf16_to_f32, Dtype::kBf16, Dtype::kF32)->Apply(Turns);
BENCHMARK_CAPTURE(BM_Cast, bf16_to_f16, Dtype::kBf16, Dtype::kF16)->Apply(Turns);

}  // namespace
}  // namespace tidegate::bench
