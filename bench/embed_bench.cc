// An allocation and its free through the C interface and the adapters, beside the C++ call.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/adapters/cccl.h"
#include "tidegate/adapters/dlpack.h"
#include "tidegate/adapters/onnxruntime.h"
#include "tidegate/adapters/pmr.h"
#include "tidegate/adapters/torch.h"
#include "tidegate/bench/support.h"
#include "tidegate/tidegate.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::bench {
namespace {

using tools::AllocationList;

void MustC(tg_status status) {
  if (status != TG_OK) [[unlikely]]
    Die(absl::InternalError(tg_last_error()));
}

struct CppRuntime {
  using Handle = Allocation;

  std::unique_ptr<Runtime> runtime = OpenRuntime();
  Stream stream = Must(runtime->NewStream("trace"));
};

// Each way has a `Handle`, `Allocate(size)` and `Free(handle, size)`.
struct CppPool : CppRuntime {
  Handle Allocate(uint64_t size) const {
    return Must(runtime->pool().Allocate(Bytes(size), stream));
  }
  void Free(const Handle& handle, uint64_t /*size*/) const { Must(runtime->pool().Free(handle)); }
};

struct CRuntime {
  using Handle = void*;

  CRuntime() {
    const std::string device = Environment("TIDEGATE_BENCH_DEVICE", "auto");
    const tg_runtime_options options = {sizeof(options), device.c_str()};
    MustC(tg_runtime_open(&options, &runtime));
    MustC(tg_stream_create(runtime, -1, "trace", &stream));
  }
  CRuntime(const CRuntime&) = delete;
  CRuntime& operator=(const CRuntime&) = delete;
  ~CRuntime() { MustC(tg_runtime_close(runtime)); }

  tg_runtime* runtime = nullptr;
  tg_stream stream = nullptr;
};

struct CPool : CRuntime {
  Handle Allocate(uint64_t size) const {
    void* address = nullptr;
    MustC(tg_pool_allocate(runtime, size, stream, &address));
    return address;
  }
  void Free(Handle address, uint64_t /*size*/) const {
    MustC(tg_pool_free(runtime, address, stream));
  }
};

struct Torch : CRuntime {
  Torch() {
    MustC(tg_runtime_device(runtime, &device));
    MustC(tg_torch_attach(runtime));
  }
  Handle Allocate(uint64_t size) const {
    return tg_torch_alloc(size, device.index, static_cast<cudaStream_t>(stream));
  }
  void Free(Handle address, uint64_t size) const {
    tg_torch_free(address, size, device.index, static_cast<cudaStream_t>(stream));
  }

  tg_device_info device = {sizeof(device)};
};

struct Cccl : CRuntime {
  Handle Allocate(uint64_t size) {
    return resource.allocate(static_cast<cudaStream_t>(stream), size);
  }
  void Free(Handle address, uint64_t size) {
    resource.deallocate(static_cast<cudaStream_t>(stream), address, size);
  }

  CcclResource resource{runtime};
};

struct CppSyncPool : CppRuntime {
  Handle Allocate(uint64_t size) const { return Must(runtime->pool().AllocateSync(Bytes(size))); }
  void Free(const Handle& handle, uint64_t /*size*/) const { Must(runtime->pool().Free(handle)); }
};

// The adapter asks ONNX Runtime only for its description, so the benchmarks need not link it.
struct Onnx : CRuntime {
  Handle Allocate(uint64_t size) { return allocator.Alloc(&allocator, size); }
  void Free(Handle address, uint64_t /*size*/) { allocator.Free(&allocator, address); }

  OrtApi api = {.CreateCpuMemoryInfo = [](auto...) noexcept -> OrtStatus* { return nullptr; },
                .ReleaseMemoryInfo = [](OrtMemoryInfo*) {}};
  OnnxAllocator allocator{runtime, api};
};

struct CppArena : CppRuntime {
  Handle Allocate(uint64_t size) const { return Must(runtime->arena().Allocate(Bytes(size))); }
  void Free(const Handle& handle, uint64_t /*size*/) const {
    Must(runtime->arena().Free(handle, Fence()));
  }
};

struct Pmr : CRuntime {
  Handle Allocate(uint64_t size) { return resource.allocate(size); }
  void Free(Handle address, uint64_t size) { resource.deallocate(address, size); }

  PinnedResource resource{runtime, {}};
};

// What shares memory in C++ is a blob, which allocates when it is first written.
struct CppBlob : CppRuntime {
  using Handle = Blob;

  Handle Allocate(uint64_t size) const {
    Blob blob(runtime->pool(), stream, Bytes(size));
    Must(blob.Write().status());
    return blob;
  }
  void Free(Handle& blob, uint64_t /*size*/) const { blob = Blob(); }
};

struct Dlpack : CRuntime {
  using Handle = tg_dlpack*;

  Handle Allocate(uint64_t size) const {
    const auto count = static_cast<int64_t>(size);
    Handle tensor = nullptr;
    MustC(tg_dlpack_allocate(runtime, {kDLUInt, 8, 1}, 1, &count, stream, &tensor));
    return tensor;
  }
  void Free(Handle tensor, uint64_t /*size*/) const { MustC(tg_dlpack_close(tensor)); }
};

template <typename Way>
class Replayer {
 public:
  explicit Replayer(const AllocationList& trace) : trace_(trace), handles_(trace.blocks.size()) {
    Run();
  }

  // Seconds for one allocation and its free.
  [[gnu::noinline]] double Run() {
    const double start = Seconds(CLOCK_THREAD_CPUTIME_ID);
    for (const AllocationList::Operation& operation : trace_.operations) {
      if (operation.kind == AllocationList::Operation::Kind::kAllocate) {
        handles_[operation.block] = way_.Allocate(operation.size.count());
      } else {
        way_.Free(handles_[operation.block], operation.size.count());
      }
    }
    return (Seconds(CLOCK_THREAD_CPUTIME_ID) - start) / static_cast<double>(handles_.size());
  }

 private:
  const AllocationList& trace_;
  Way way_;
  std::vector<typename Way::Handle> handles_;
};

// The two take turns over one trace. `ratio` is the first's median time over the second's.
template <typename Way, typename Yardstick = CppPool>
void BM_Embedded(benchmark::State& state) {
  const AllocationList trace = Must(tools::ReadAllocations(
      absl::StrCat(Environment("TIDEGATE_BENCH_TRACES", "bench/traces"), "/llama_generate.csv")));
  Replayer<Way> way(trace);
  Replayer<Yardstick> yardstick(trace);
  std::vector<double> ours;
  std::vector<double> theirs;
  for ([[maybe_unused]] auto _ : state) {
    // In runs, so that each is timed with its own code and data in the caches.
    for (int run = 0; run < 5; ++run) ours.push_back(way.Run());
    for (int run = 0; run < 5; ++run) theirs.push_back(yardstick.Run());
  }
  state.counters = {{"ns", Median(ours) * 1e9},
                    {"cpp_ns", Median(theirs) * 1e9},
                    {"ratio", Median(ours) / Median(theirs)}};
}
BENCHMARK(BM_Embedded<CPool>)->Unit(benchmark::kMillisecond);
BENCHMARK(BM_Embedded<Torch>)->Unit(benchmark::kMillisecond);
BENCHMARK(BM_Embedded<Cccl>)->Unit(benchmark::kMillisecond);
BENCHMARK(BM_Embedded<Pmr, CppArena>)->Unit(benchmark::kMillisecond);
BENCHMARK(BM_Embedded<Dlpack, CppBlob>)->Unit(benchmark::kMillisecond);

void BM_EmbeddedOnnx(benchmark::State& state) {
  if (!OpenRuntime()->device_info().host_accessible) {
    state.SkipWithMessage("the adapter is for the CPU");
    return;
  }
  BM_Embedded<Onnx, CppSyncPool>(state);
}
BENCHMARK(BM_EmbeddedOnnx)->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace tidegate::bench
