// Runs trials, each in a process that belongs to its allocator.
//
// Over the stand-in each trial has a new process, so none inherits another's heap. Starting CUDA on
// a GPU is slow, so there an allocator keeps one process, and gives all of its memory back after
// each trial. The calling process must not use CUDA or start a thread.

#ifndef TIDEGATE_BENCH_PEERS_TRIAL_RUNNER_H_
#define TIDEGATE_BENCH_PEERS_TRIAL_RUNNER_H_

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/bench/peers/allocator_spec.h"
#include "tidegate/bench/peers/child.h"
#include "tidegate/bench/peers/trial.h"
#include "tidegate/bench/peers/work.h"

namespace tidegate::peers {

class TrialRunner {
 public:
  struct Options {
    // Use the stand-in even if there is a GPU.
    bool stand_in = false;
    // Keep each allocator's process over the stand-in too.
    bool keep_processes = false;
  };

  // `folder` has the shims.
  TrialRunner(std::string folder, Options options);

  // The GPU's name, or nothing over the stand-in.
  const std::optional<std::string>& gpu() const { return gpu_; }
  std::vector<AllocatorSpec> Specs() const;

  // These are Trial's three measures.
  double Nanoseconds(const AllocatorSpec& spec, const Work& work);
  Usage Use(const AllocatorSpec& spec, const Work& work);
  std::optional<CallCounts> RunWithin(const AllocatorSpec& spec, const Work& work,
                                      std::optional<size_t> budget);

 private:
  struct Request;

  static void Serve(const Libraries& libraries, const Channel& parent);
  template <typename Result>
  Result Ask(const AllocatorSpec& spec, const Work& work, const Request& request);

  std::string folder_;
  std::optional<std::string> gpu_;
  bool keep_processes_;
  // By the name of the allocator.
  std::map<std::string_view, Child> processes_;
};

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_TRIAL_RUNNER_H_
