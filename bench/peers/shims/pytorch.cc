// PyTorch's caching allocator.

#include <mutex>

#include "tidegate/bench/peers/shims/pytorch_allocator.h"

namespace tidegate::peers {

AllocatorUnderTest* NewAllocator(const Setup& setup) {
  static std::once_flag once;
  std::call_once(once, StartPyTorch);
  return new PyTorchAllocator(setup);
}

}  // namespace tidegate::peers
