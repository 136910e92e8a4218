// Makes Tidegate's pool the CUDA allocator of a libtorch program. docs/adapters.md has the command
// that builds it.

#include <ATen/ops/empty.h>
#include <ATen/ops/ones.h>
#include <c10/cuda/CUDAGuard.h>
#include <tidegate/adapters/torch.h>
#include <tidegate/tidegate.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <cstdint>
#include <iostream>
#include <memory>
#include <stdexcept>

namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;

void Check(tg_status status) {
  if (status != TG_OK) throw std::runtime_error(tg_last_error());
}

// Call it before PyTorch first uses CUDA. The runtime stays open, since tensors may outlive main().
tg_runtime* InstallPool(uint64_t budget) {
  // PyTorch never destroys its own streams, so they can be lazy. It aligns tensors to 512 bytes.
  const tg_runtime_options options = {.struct_size = sizeof(options),
                                      .device = "cuda:0",
                                      .budget = budget,
                                      .foreign_streams = TG_IMPORT_LAZY,
                                      .alignment = 512};
  tg_runtime* runtime = nullptr;
  Check(tg_runtime_open(&options, &runtime));
  Check(tg_torch_attach(runtime));

  const auto allocator =
      std::make_shared<pluggable::CUDAPluggableAllocator>(tg_torch_alloc, tg_torch_free);
  allocator->set_record_stream_fn(tg_torch_record_stream);
  allocator->set_reset_fn(tg_torch_empty_cache);
  allocator->set_memory_fraction_fn(tg_torch_set_memory_fraction);
  allocator->set_begin_allocate_to_pool([](auto&&...) { tg_torch_refuse_capture(); });
  pluggable::changeCurrentAllocator(allocator);
  return runtime;
}

// Each tensor is freed while its work is still queued, and the next one reuses its memory.
double SumOnASideStream() {
  const c10::cuda::CUDAStreamGuard on_side(c10::cuda::getStreamFromPool());
  at::Tensor values = at::ones({1 << 20}, at::kCUDA);
  for (int step = 0; step < 31; ++step) values = values.add(1);
  return values.sum().item<double>();
}

void Run() {
  tg_runtime* const runtime = InstallPool(16 << 20);
  std::cout << "The sum is " << static_cast<int64_t>(SumOnASideStream()) << ".\n";

  tg_memory_stats stats = {.struct_size = sizeof(stats)};
  Check(tg_pool_stats(runtime, -1, &stats));
  std::cout << "PyTorch asked for " << (stats.total_requested >> 20) << " MiB, and the pool held "
            << (stats.peak_reserved >> 20) << " MiB.\n";
  try {
    at::empty({32 << 20}, at::device(at::kCUDA).dtype(at::kByte));
  } catch (const std::runtime_error& error) {
    std::cout << error.what() << "\n";
  }
}

}  // namespace

int main() {
  try {
    Run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  return 0;
}
