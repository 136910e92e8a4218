// The pool as PyTorch's allocator: the package's own extension, over libtidegate.so.

#include "tidegate/tidegate.h"

#include <mutex>
#include <string>
#include <vector>

#include "tidegate/bench/peers/shims/pytorch_allocator.h"
#include "tidegate/torch/extension.h"

namespace tidegate::peers {
namespace {

// Does what tidegate.torch.install_allocator() does.
void Install() {
  std::vector<tg_runtime*> runtimes(c10::cuda::device_count());
  for (size_t i = 0; i < runtimes.size(); ++i) {
    const std::string device = "cuda:" + std::to_string(i);
    tg_runtime_options options = {};
    options.struct_size = sizeof(options);
    options.device = device.c_str();
    options.foreign_streams = TG_IMPORT_LAZY;
    options.alignment = 512;
    options.separate_small_blocks = 1;
    if (tg_runtime_open(&options, &runtimes[i]) != TG_OK) Fail(tg_last_error());
    if (tg_pool_expect_undeclared_uses(runtimes[i], -1) != TG_OK) Fail(tg_last_error());
  }
  if (const char* error = tg_pytorch_install_cuda(runtimes.data(), runtimes.size())) Fail(error);
  StartPyTorch();
}

}  // namespace

AllocatorUnderTest* NewAllocator(const Setup& setup) {
  static std::once_flag once;
  std::call_once(once, Install);
  return new PyTorchAllocator(setup);
}

}  // namespace tidegate::peers
