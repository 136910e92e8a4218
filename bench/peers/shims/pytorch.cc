// PyTorch's caching allocator.

#include <mutex>

#include "tidegate/bench/peers/shims/pytorch_contestant.h"

namespace tidegate::peers {

Contestant* NewContestant(const Setup& setup) {
  static std::once_flag once;
  std::call_once(once, StartPyTorch);
  return new PyTorchContestant(setup);
}

}  // namespace tidegate::peers
