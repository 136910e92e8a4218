// The pool on real allocation traces, from the folder that TIDEGATE_BENCH_TRACES names.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/bench/support.h"
#include "tidegate/tools/replay/allocation_file.h"
#include "tidegate/tools/replay/replayer.h"

namespace tidegate::bench {
namespace {

using tools::AllocationList;

// The time is for one allocation and its free, once the pool has grown. The other counters are
// those of `tidegate replay --passes 2`.
void BM_AllocateFree(benchmark::State& state, const char* name) {
  const AllocationList trace = Must(tools::ReadAllocations(
      absl::StrCat(Environment("TIDEGATE_BENCH_TRACES", "bench/traces"), "/", name, ".csv")));
  const tools::ReplayResult replay = Must(tools::ReplayAllocations(Device(), trace, {.passes = 2}));
  state.counters["live/reserved"] = static_cast<double>(replay.peak_live.count()) /
                                    static_cast<double>(replay.peak_reserved.count());
  state.counters["second_pass_calls"] = static_cast<double>(replay.driver_calls);

  const auto runtime = OpenRuntime();
  Pool& pool = runtime->pool();
  const Stream stream = Must(runtime->NewStream("trace"));
  std::vector<Allocation> blocks(trace.blocks.size());
  const auto run = [&] {
    for (const AllocationList::Operation& operation : trace.operations) {
      if (operation.kind == AllocationList::Operation::Kind::kAllocate) {
        blocks[operation.block] = Must(pool.Allocate(operation.size, stream));
      } else {
        Must(pool.Free(blocks[operation.block]));
      }
    }
  };
  run();
  const BesideMutex ratio(state, static_cast<double>(blocks.size()));
  for ([[maybe_unused]] auto _ : state) run();
}
BENCHMARK_CAPTURE(BM_AllocateFree, gpt2_train_fixed, "gpt2_train_fixed");
BENCHMARK_CAPTURE(BM_AllocateFree, llama_generate, "llama_generate");
BENCHMARK_CAPTURE(BM_AllocateFree, llama_train_varlen, "llama_train_varlen");
BENCHMARK_CAPTURE(BM_AllocateFree, lora_checkpointed, "lora_checkpointed");

}  // namespace
}  // namespace tidegate::bench
