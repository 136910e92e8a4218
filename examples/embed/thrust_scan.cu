// Runs Thrust with its vectors and its temporaries in Tidegate's pool.

#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/scan.h>
#include <tidegate/adapters/cccl_thrust.h>
#include <tidegate/tidegate.h>

#include <cstdio>
#include <exception>
#include <stdexcept>

namespace {

constexpr int kCount = 1 << 20;

void Check(tg_status status) {
  if (status != TG_OK) throw std::runtime_error(tg_last_error());
}

// Returns the last of the running sums of `kCount` ones.
int CountUp(tg_runtime* runtime) {
  tg_stream native = nullptr;
  Check(tg_stream_create(runtime, -1, "scan", &native));
  const auto stream = static_cast<cudaStream_t>(native);

  const tidegate::CcclResource resource(runtime);
  tidegate::ThrustResource containers(resource);
  tidegate::ThrustResource temporaries(resource, stream);

  thrust::device_vector<int, tidegate::ThrustAllocator<int>> sums(kCount, 1, &containers);
  // The scan's temporaries are freed while it still runs.
  thrust::inclusive_scan(thrust::cuda::par_nosync(&temporaries).on(stream), sums.begin(),
                         sums.end(), sums.begin());
  Check(tg_synchronize(runtime, stream, -1));
  return sums.back();
}

}  // namespace

int main() try {
  tg_runtime_options options = {sizeof(options)};
  options.device = "cuda:0";
  options.budget = 64 << 20;
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(&options, &runtime));

  const int last = CountUp(runtime);

  tg_memory_stats stats = {sizeof(stats)};
  Check(tg_pool_stats(runtime, -1, &stats));
  Check(tg_runtime_close(runtime));
  std::printf("Thrust counted to %d, with %lu allocations from the pool.\n", last,
              stats.allocations);
  return last == kCount && stats.allocations >= 2 && stats.live == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "thrust_scan: %s\n", error.what());
  return 1;
}
