// The allocators that the benchmark compares, and how each is loaded.

#ifndef TIDEGATE_BENCH_PEERS_ALLOCATOR_SPEC_H_
#define TIDEGATE_BENCH_PEERS_ALLOCATOR_SPEC_H_

#include <string_view>

namespace tidegate::peers {

struct AllocatorSpec {
  std::string_view name;
  // Empty for the pool's C++ interface, which is linked in.
  std::string_view shim;
  std::string_view pytorch_settings;
  bool takes_budget = true;
};

// These three are called as PyTorch calls its allocator for a tensor.
inline constexpr AllocatorSpec kTidegate = {"Tidegate", "tidegate.so"};
inline constexpr AllocatorSpec kPyTorch = {"PyTorch", "pytorch.so"};
inline constexpr AllocatorSpec kExpandable = {"PyTorch expandable", "pytorch.so",
                                              "expandable_segments:True"};

// These three are called directly, as a C++ program would call them.
inline constexpr AllocatorSpec kCppPool = {"Pool from C++"};
inline constexpr AllocatorSpec kRmm = {"RMM", "rmm.so"};
inline constexpr AllocatorSpec kMallocAsync = {
    .name = "cudaMallocAsync", .shim = "malloc_async.so", .takes_budget = false};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_ALLOCATOR_SPEC_H_
