#include "tidegate/adapters/torch.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string>

#include "tidegate/embed/internal/boundary.h"

namespace {

// PyTorch's device index is an int8_t.
constexpr int kDevices = 128;

// One for each device, because the handle of the default stream is the same on all of them. Nothing
// here has a destructor, so a tensor may be freed at any time during exit.
constinit std::array<std::atomic<tg_runtime*>, kDevices> attached{};

tg_runtime* Attached(int device) {
  return device >= 0 && device < kDevices ? attached[device].load() : nullptr;
}

[[noreturn, gnu::cold]] void Throw(tg_status status, const std::string& message) {
  // Programs that retry with a smaller batch look for PyTorch's own words.
  throw std::runtime_error(
      (status == TG_OUT_OF_MEMORY ? "CUDA out of memory. Tidegate: " : "Tidegate: ") + message);
}

[[noreturn, gnu::cold]] void ThrowNotAttached(int device) {
  Throw(TG_FAILED_PRECONDITION, "no runtime serves cuda:" + std::to_string(device) +
                                    ". Open one on it, and give it to tg_torch_attach()");
}

void Check(tg_status status) {
  if (status != TG_OK) Throw(status, tg_last_error());
}

tg_runtime* RuntimeOf(int device) {
  tg_runtime* const runtime = Attached(device);
  if (runtime == nullptr) ThrowNotAttached(device);
  return runtime;
}

bool HasLiveMemory(tg_runtime* runtime) {
  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  return runtime != nullptr && tg_pool_stats(runtime, -1, &stats) == TG_OK && stats.live > 0;
}

}  // namespace

tg_status tg_torch_attach(tg_runtime* runtime) {
  tg_device_info device = {.struct_size = sizeof(device)};
  if (const tg_status status = tg_runtime_device(runtime, &device); status != TG_OK) return status;
  if (const tg_status status = tg_pool_expect_undeclared_uses(runtime, -1); status != TG_OK)
    return status;
  return tidegate::internal::Guard([&] {
    std::atomic<tg_runtime*>& slot = attached.at(device.index);
    tg_runtime* earlier = slot;
    do {
      if (earlier != runtime && HasLiveMemory(earlier)) {
        return absl::FailedPreconditionError(
            "PyTorch has another runtime for this device, with live memory. Free that first");
      }
    } while (!slot.compare_exchange_strong(earlier, runtime));
    return absl::OkStatus();
  });
}

void* tg_torch_alloc(size_t size, int device, CUstream_st* stream) {
  void* address = nullptr;
  Check(tg_pool_allocate(RuntimeOf(device), size, stream, &address));
  return address;
}

void tg_torch_free(void* address, size_t /*size*/, int device, CUstream_st* stream) {
  // It runs in destructors. After a fork, at exit or on a failed device, the memory just stays.
  if (tg_pool_free(Attached(device), address, stream) == TG_INVALID_ARGUMENT) {
    std::fprintf(stderr, "tidegate: cannot free PyTorch's memory: %s\n", tg_last_error());
  }
}

void tg_torch_record_stream(void* address, CUstream_st* stream) {
  // PyTorch does not say which device the memory is on.
  for (tg_runtime* const runtime : attached) {
    tg_allocation_info found = {.struct_size = sizeof(found)};
    if (runtime == nullptr || tg_pool_find(runtime, address, &found) != TG_OK) continue;
    Check(tg_pool_record_stream(runtime, address, -1, stream));
  }
}

void tg_torch_empty_cache() {
  for (tg_runtime* const runtime : attached) {
    if (runtime == nullptr) continue;
    // One that was closed has nothing to give back.
    const tg_status status = tg_pool_trim(runtime, -1, nullptr);
    if (status != TG_INVALID_ARGUMENT) Check(status);
  }
}

void tg_torch_set_memory_fraction(double fraction, int device) {
  if (!(fraction >= 0 && fraction <= 1)) {  // NOLINT(readability-simplify-boolean-expr): NaN.
    Throw(TG_INVALID_ARGUMENT, "the fraction of memory must be from 0 to 1");
  }
  tg_runtime* const runtime = RuntimeOf(device);
  tg_device_info info = {.struct_size = sizeof(info)};
  Check(tg_runtime_device(runtime, &info));
  const auto budget = static_cast<uint64_t>(fraction * static_cast<double>(info.memory));
  // A budget of 0 would mean none.
  Check(tg_pool_set_budget(runtime, -1, std::max<uint64_t>(budget, 1)));
}

void tg_torch_refuse_capture() {
  Throw(TG_UNSUPPORTED,
        "this allocator cannot capture a CUDA graph or use a MemPool. Run without them, or with "
        "PyTorch's own allocator");
}
