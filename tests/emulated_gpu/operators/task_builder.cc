#include "tidegate/tests/emulated_gpu/operators/task_builder.h"

#include <ATen/Parallel.h>
#include <c10/util/hash.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "tidegate/tests/emulated_gpu/operators/call.h"

// PyTorch's wheel has these two libraries, and not their headers. Both settings are per thread.
extern "C" void omp_set_num_threads(int threads);
extern "C" int MKL_Set_Num_Threads_Local(int threads);

namespace tidegate::emulated_gpu {
namespace {

// A tensor in more pieces than this is declared whole, gaps included.
constexpr size_t kMostRuns = 4096;

std::atomic<bool> stopped = false;
std::atomic<int> running = 0;
const pid_t kProcess = getpid();

// Declares each run of adjacent elements, so that two streams may use different columns of a
// matrix.
void Declare(const Layout& layout, uintptr_t address, bool writes,
             std::vector<fake_cuda::Access>& accesses) {
  const size_t element = c10::elementSize(layout.type);
  // Each dimension's stride in bytes, and its size.
  std::vector<std::pair<size_t, size_t>> dimensions;
  for (size_t i = 0; i < layout.sizes.size(); ++i) {
    if (layout.sizes[i] > 1) dimensions.emplace_back(layout.strides[i] * element, layout.sizes[i]);
  }
  std::ranges::sort(dimensions);
  size_t length = element;
  std::vector<uintptr_t> starts = {address};
  for (const auto& [stride, size] : dimensions) {
    const size_t runs = starts.size();
    if (stride <= length) {
      length += stride * (size - 1);
    } else if (runs * size > kMostRuns) {
      accesses.push_back({address, layout.Extent(), writes});
      return;
    } else {
      for (size_t i = runs; i < runs * size; ++i) starts.push_back(starts[i - runs] + stride);
    }
  }
  for (const uintptr_t start : starts) accesses.push_back({start, length, writes});
}

// The order of a sum depends on the number of threads, and every stream must give the same bits.
void UseOneThread() {
  thread_local bool done = false;
  if (std::exchange(done, true)) return;
  // The first call on a thread applies PyTorch's own setting, which would undo ours.
  at::get_num_threads();
  omp_set_num_threads(1);
  MKL_Set_Num_Threads_Local(1);
}

// In a graph the seed and the offset are in device memory, and are the task's last two ranges.
uint64_t Seed(const at::PhiloxCudaState& state, std::span<std::byte* const> bytes) {
  uint64_t seed = state.seed_.val;
  uint64_t offset = state.offset_.val;
  if (state.captured_) {
    std::memcpy(&seed, bytes[bytes.size() - 2], sizeof(seed));
    std::memcpy(&offset, bytes.back(), sizeof(offset));
    offset += state.offset_intragraph_;
  }
  // The CPU's generator uses only the low half, so every bit must reach that.
  return c10::twang_mix64(c10::twang_mix64(seed) + offset);
}

}  // namespace

void TaskBuilder::AddDeviceTensor(const at::Tensor& tensor, bool written) {
  const Layout& layout = entries_.emplace_back(Entry{.layout = Layout::Of(tensor)}).layout;
  const auto* start =
      static_cast<const std::byte*>(written ? tensor.mutable_data_ptr() : tensor.const_data_ptr());
  task_.ranges.emplace_back(start, layout.Extent());
  if (tensor.numel() > 0)
    Declare(layout, reinterpret_cast<uintptr_t>(start), written, task_.footprint.accesses);
}

void TaskBuilder::AddHostTensor(at::Tensor tensor) {
  entries_.push_back({.host = std::move(tensor)});
  task_.ranges.emplace_back();
}

void TaskBuilder::SeedFrom(const at::PhiloxCudaState& state) { random_ = state; }

Task TaskBuilder::Build(Work work) && {
  if (random_ && random_->captured_) {
    for (const int64_t* word : {random_->seed_.ptr, random_->offset_.ptr}) {
      task_.ranges.push_back(std::as_bytes(std::span(word, 1)));
      task_.footprint.accesses.push_back({reinterpret_cast<uintptr_t>(word), sizeof(*word), false});
    }
  }
  task_.run = [label = task_.footprint.label, entries = std::move(entries_), random = random_,
               work = std::move(work)](std::span<std::byte* const> bytes) {
    std::optional<std::string> error;
    ++running;
    try {
      if (!stopped) {
        UseOneThread();
        const CpuScope scope;
        Tensors tensors;
        for (size_t i = 0; i < entries.size(); ++i) {
          tensors.push_back(entries[i].host.defined() ? entries[i].host
                                                      : entries[i].layout.View(bytes[i]));
        }
        work(tensors, random ? Seed(*random, bytes) : 0);
      }
    } catch (const c10::Error& thrown) {
      error = label + ": " + thrown.what_without_backtrace();
    } catch (const std::exception& thrown) {
      error = label + ": " + thrown.what();
    }
    --running;
    return error;
  };
  return std::move(task_);
}

void StopWork() {
  stopped = true;
  // A forked child has the count, and none of the threads.
  while (running > 0 && getpid() == kProcess) std::this_thread::yield();
}

}  // namespace tidegate::emulated_gpu
