// Runs one contestant on one piece of work.
//
// Each trial has a new process, so none inherits another's heap, and PyTorch's allocator, of which
// a process has one, starts empty. The calling process must not use CUDA or start a thread.

#ifndef TIDEGATE_BENCH_PEERS_ARENA_H_
#define TIDEGATE_BENCH_PEERS_ARENA_H_

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/bench/peers/stand_in/control.h"
#include "tidegate/bench/peers/work.h"

namespace tidegate::peers {

struct Entrant {
  std::string_view name;
  // Empty for our own pool.
  std::string_view shim;
  std::string_view pytorch_settings;
  bool takes_budget = true;
};

inline constexpr Entrant kOurs = {"Tidegate"};
inline constexpr Entrant kPyTorch = {"PyTorch", "pytorch.so"};
inline constexpr Entrant kRmm = {"RMM", "rmm.so"};

// What a pass over the work takes, once the allocator has grown.
struct Usage {
  size_t peak_reserved = 0;
  // Only the stand-in counts calls. Those that let another stream use a block are apart.
  CallCounts calls{};
  CallCounts calls_for_edges{};
};

class Arena {
 public:
  // `libraries` is the folder of the shims. Without `stand_in` it takes a GPU if there is one.
  Arena(std::string libraries, bool stand_in);

  // The GPU's name, or nothing over the stand-in.
  const std::optional<std::string>& gpu() const { return gpu_; }
  std::vector<Entrant> Entrants() const;

  // For an allocation and its free, as each thread sees it.
  double Nanoseconds(const Entrant& entrant, const Work& work) const;
  // These two are for work with one thread.
  Usage Use(const Entrant& entrant, const Work& work) const;
  // The calls that one pass made in a new allocator, or nothing if it did not fit.
  std::optional<CallCounts> RunWithin(const Entrant& entrant, const Work& work,
                                      size_t budget) const;

 private:
  class Trial;

  std::string libraries_;
  std::optional<std::string> gpu_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_ARENA_H_
