// The device's kernels for the norm, AdamW and casts, beside a copy within its memory.

#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tidegate/bench/support.h"
#include "tidegate/memory/kernels/convert.h"
#include "tidegate/training/adamw.h"

namespace tidegate::bench {
namespace {

// Four arrays of fp32 values, as many tensors of one size. TIDEGATE_BENCH_VALUES sets their length.
class Arrays {
 public:
  explicit Arrays(size_t tensor) : tensor_(std::min(tensor, count_)) {
    for (Allocation& array : arrays_) {
      array = Must(runtime_->pool().Allocate(Bytes(count_ * sizeof(float)), stream_));
      Must(backend().Fill(stream(), array.data(), std::byte{0x3c}, array.size()));
    }
  }
  Arrays(const Arrays&) = delete;
  Arrays& operator=(const Arrays&) = delete;
  ~Arrays() {
    for (const Allocation& array : arrays_) Must(runtime_->pool().Free(array));
  }

  Backend& backend() const { return runtime_->backend(); }
  StreamHandle stream() const { return stream_.handle(); }
  size_t count() const { return count_; }
  size_t tensor() const { return tensor_; }
  float* operator[](size_t array) const { return reinterpret_cast<float*>(arrays_[array].data()); }

  // `of_copy` is the rate at which `launch` reads and writes bytes, over that of a copy just
  // before.
  void Measure(benchmark::State& state, size_t bytes_per_value,
               const std::function<absl::Status()>& launch) const {
    const auto copy = [this] {
      return backend().Copy(stream(), (*this)[3], (*this)[2], arrays_[2].size());
    };
    SecondsOf(launch);
    std::vector<double> rates;
    std::vector<double> shares;
    while (state.KeepRunning()) {
      const double copy_rate = 2.0 * sizeof(float) * static_cast<double>(count_) / SecondsOf(copy);
      const double seconds = SecondsOf(launch);
      rates.push_back(static_cast<double>(bytes_per_value * count_) / seconds);
      shares.push_back(rates.back() / copy_rate);
      state.SetIterationTime(seconds);
    }
    state.counters["GBps"] = Median(rates) / 1e9;
    state.counters["of_copy"] = Median(shares);
  }

 private:
  // Several in a row, so that the wait at the end counts for little.
  double SecondsOf(const std::function<absl::Status()>& launch) const {
    constexpr int kLaunches = 8;
    const double start = Seconds();
    for (int i = 0; i < kLaunches; ++i) Must(launch());
    Must(runtime_->sync().HostWait(stream_));
    return (Seconds() - start) / kLaunches;
  }

  const size_t count_ = std::stoull(Environment("TIDEGATE_BENCH_VALUES", "134217728"));
  const size_t tensor_;
  const std::unique_ptr<Runtime> runtime_ = OpenRuntime();
  const Stream stream_ = Must(runtime_->NewStream("kernels"));
  std::array<Allocation, 4> arrays_;
};

void BM_KernelNorm(benchmark::State& state) {
  const Arrays arrays(state.range(0));
  const AdamW adamw = Must(AdamW::Create(0));
  std::vector<std::span<const float>> tensors;
  for (size_t at = 0; at + arrays.tensor() <= arrays.count(); at += arrays.tensor())
    tensors.emplace_back(arrays[0] + at, arrays.tensor());
  arrays.Measure(state, sizeof(float), [&] {
    return adamw.SumSquaresOfEach(arrays.backend(), arrays.stream(), tensors,
                                  reinterpret_cast<double*>(arrays[1]));
  });
}

void BM_KernelAdamW(benchmark::State& state) {
  const Arrays arrays(state.range(0));
  const AdamW adamw = Must(AdamW::Create(0));
  std::vector<AdamWUpdate> updates;
  for (size_t at = 0; at + arrays.tensor() <= arrays.count(); at += arrays.tensor()) {
    updates.push_back(
        {{arrays[0] + at, arrays[1] + at, arrays[2] + at, arrays[3] + at, nullptr, arrays.tensor()},
         {1e-3, 0.9, 0.95, 1e-8, 0.1}});
  }
  arrays.Measure(state, 7 * sizeof(float),
                 [&] { return adamw.Update(arrays.backend(), arrays.stream(), updates); });
}

void BM_KernelCast(benchmark::State& state, internal::Conversion conversion) {
  const Arrays arrays(1);
  const Layout layout = Must(Layout::Contiguous({static_cast<int64_t>(arrays.count())}));
  arrays.Measure(state, sizeof(float) + sizeof(uint16_t), [&] {
    return internal::LaunchConvert(arrays.backend(), arrays.stream(),
                                   {conversion, reinterpret_cast<std::byte*>(arrays[1]), layout,
                                    reinterpret_cast<std::byte*>(arrays[0]), layout});
  });
}

void Turns(benchmark::Benchmark* kernel) {
  kernel->Iterations(5)->UseManualTime()->Unit(benchmark::kMillisecond);
}
// The argument is the number of values in a tensor.
BENCHMARK(BM_KernelNorm)->Arg(1 << 16)->Arg(1 << 22)->Apply(Turns);
BENCHMARK(BM_KernelAdamW)->Arg(1 << 16)->Arg(1 << 22)->Apply(Turns);
BENCHMARK_CAPTURE(BM_KernelCast, f32_to_bf16, internal::Conversion::kF32ToBf16)->Apply(Turns);
BENCHMARK_CAPTURE(BM_KernelCast, f16_to_f32, internal::Conversion::kF16ToF32)->Apply(Turns);

}  // namespace
}  // namespace tidegate::bench
