// The allocators that take part.

#ifndef TIDEGATE_BENCH_PEERS_ENTRANT_H_
#define TIDEGATE_BENCH_PEERS_ENTRANT_H_

#include <string_view>

namespace tidegate::peers {

struct Entrant {
  std::string_view name;
  // Empty for the pool's C++ interface, which is linked in.
  std::string_view shim;
  std::string_view pytorch_settings;
  bool takes_budget = true;
};

// These three are called as PyTorch calls its allocator for a tensor.
inline constexpr Entrant kTidegate = {"Tidegate", "tidegate.so"};
inline constexpr Entrant kPyTorch = {"PyTorch", "pytorch.so"};
inline constexpr Entrant kExpandable = {"PyTorch expandable", "pytorch.so",
                                        "expandable_segments:True"};

// These three are called directly, as a C++ program would call them.
inline constexpr Entrant kCppPool = {"Pool from C++"};
inline constexpr Entrant kRmm = {"RMM", "rmm.so"};
inline constexpr Entrant kMallocAsync = {
    .name = "cudaMallocAsync", .shim = "malloc_async.so", .takes_budget = false};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_ENTRANT_H_
