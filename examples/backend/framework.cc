// A very small framework on the toy device: its tensors come from the pool, and the race checker
// watches its kernels. With --forget-wait it leaves out a wait, which the checker reports.

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "tidegate/tidegate.h"
#include "toy_device.h"

namespace {

void Check(tg_status status) {
  if (status != TG_OK) throw std::runtime_error(tg_last_error());
}

// This class is the framework's whole allocator.
class Tensor {
 public:
  Tensor(tg_runtime* runtime, size_t count, tg_stream stream) : runtime_(runtime), stream_(stream) {
    void* address = nullptr;
    Check(tg_pool_allocate(runtime, count * sizeof(int64_t), stream, &address));
    values_ = {static_cast<int64_t*>(address), count};
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  // Kernels may still be queued. The memory is reused only after them.
  ~Tensor() { tg_pool_free(runtime_, values_.data(), stream_); }

  // Queues a kernel, and declares it to the race checker.
  void Launch(tg_stream stream, int32_t access, const char* name,
              const std::function<void(std::span<int64_t>)>& kernel) const {
    Check(tg_pool_use(runtime_, values_.data(), stream));
    using Work = std::function<void()>;
    const tg_callback run = [](void* work) {
      (*std::unique_ptr<Work>(static_cast<Work*>(work)))();
    };
    auto work = std::make_unique<Work>([kernel, values = values_] { kernel(values); });
    Check(tg_run_on_stream(runtime_, stream, run, work.release()));
    Check(tg_declare(runtime_, stream, access, values_.data(), values_.size_bytes(), name));
  }

 private:
  tg_runtime* const runtime_;
  void* const stream_;
  std::span<int64_t> values_;
};

// One stream fills 64 tensors of 1 MiB, and another adds them up.
int64_t Sum(tg_runtime* runtime, bool forget_wait) {
  tg_stream producer = nullptr;
  tg_stream consumer = nullptr;
  Check(tg_stream_create(runtime, -1, "producer", &producer));
  Check(tg_stream_create(runtime, -1, "consumer", &consumer));
  const auto sum = std::make_shared<int64_t>();
  for (int step = 0; step < 64; ++step) {
    const Tensor tensor(runtime, 1 << 17, producer);
    tensor.Launch(producer, TG_WRITE, "iota",
                  [](std::span<int64_t> values) { std::iota(values.begin(), values.end(), 0); });
    if (!forget_wait || step > 0) {
      tg_point filled = 0;
      Check(tg_record(runtime, producer, &filled));
      Check(tg_wait(runtime, consumer, filled));
    }
    tensor.Launch(consumer, TG_READ, "sum", [sum](std::span<int64_t> values) {
      *sum = std::accumulate(values.begin(), values.end(), *sum);
    });
  }
  Check(tg_synchronize(runtime, consumer, -1));
  return *sum;
}

// Returns the number of races.
uint64_t Run(bool forget_wait) {
  const tg_backend device = NewToyDevice();
  const tg_runtime_options options = {
      .struct_size = sizeof(options), .budget = 4 << 20, .backend = &device, .check = 1};
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(&options, &runtime));
  const int64_t sum = Sum(runtime, forget_wait);

  tg_memory_stats memory = {.struct_size = sizeof(memory)};
  tg_sync_stats ordering = {.struct_size = sizeof(ordering)};
  Check(tg_pool_stats(runtime, -1, &memory));
  Check(tg_runtime_stats(runtime, &ordering));
  Check(tg_runtime_close(runtime));
  std::printf("The sum is %ld. %lu MiB of tensors went through a budget of %lu MiB. Races: %lu\n",
              sum, memory.total_requested >> 20, memory.budget >> 20, ordering.races);
  return ordering.races;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return Run(argc > 1 && std::string_view(argv[1]) == "--forget-wait") == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
