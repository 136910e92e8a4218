// Uploads a vector in pinned memory, and drops it while the copy may still be queued.

#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "tidegate/adapters/pmr.h"

namespace {

void Check(tg_status status) {
  if (status == TG_OK) return;
  std::fprintf(stderr, "%s\n", tg_last_error());
  std::_Exit(1);
}

int SumAfterRoundTrip(tg_runtime* runtime, tg_stream stream) {
  constexpr size_t kCount = 1000;
  constexpr size_t kSize = kCount * sizeof(int);
  tidegate::PinnedResource pinned(runtime, {stream});
  void* on_device = nullptr;
  Check(tg_pool_allocate(runtime, kSize, stream, &on_device));
  {
    std::pmr::vector<int> batch(kCount, &pinned);
    std::iota(batch.begin(), batch.end(), 1);
    Check(tg_copy(runtime, stream, on_device, batch.data(), kSize));
  }  // Safe: nothing gets this memory before the copy ends.

  std::pmr::vector<int> result(kCount, &pinned);
  Check(tg_copy(runtime, stream, result.data(), on_device, kSize));
  Check(tg_pool_free(runtime, on_device, stream));
  Check(tg_synchronize(runtime, stream, -1));
  return std::accumulate(result.begin(), result.end(), 0);
}

}  // namespace

int main() {
  tg_runtime* runtime = nullptr;
  tg_stream stream = nullptr;
  Check(tg_runtime_open(nullptr, &runtime));
  Check(tg_stream_create(runtime, -1, "copy", &stream));
  const int sum = SumAfterRoundTrip(runtime, stream);
  std::printf("1 + ... + 1000 = %d\n", sum);
  Check(tg_runtime_close(runtime));
  return sum == 500500 ? 0 : 1;
}
