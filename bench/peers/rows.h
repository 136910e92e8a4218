// The benchmark's experiments. Each adds its tables to the report.

#ifndef TIDEGATE_BENCH_PEERS_ROWS_H_
#define TIDEGATE_BENCH_PEERS_ROWS_H_

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tidegate/bench/peers/report.h"
#include "tidegate/bench/peers/trial_runner.h"
#include "tidegate/tools/replay/allocation_file.h"

namespace tidegate::peers {

struct NamedTrace {
  std::string name;
  tools::AllocationList trace;
};

struct Benchmark {
  TrialRunner runner;
  std::vector<NamedTrace> traces;
  int rounds = 0;
};

struct Experiment {
  std::string_view name;
  std::string_view summary;
  void (*run)(Benchmark& benchmark, Report& report);
};

std::span<const Experiment> Experiments();

}  // namespace tidegate::peers

#endif  // TIDEGATE_BENCH_PEERS_ROWS_H_
