// What the race checker costs when it is on.

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "tidegate/bench/support.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/tools/checkpoint/stream_checkpoint.h"
#include "tidegate/tools/checkpoint/synthetic_checkpoint.h"

namespace tidegate::bench {
namespace {

double SecondsToStream(const Checkpoint& checkpoint, bool check) {
  const auto runtime = OpenRuntime({.budget = checkpoint.size() / 4, .check = check});
  if (!check && runtime->checker() != nullptr) {
    Die(absl::FailedPreconditionError("TIDEGATE_CHECK leaves nothing to compare with. Unset it."));
  }
  const absl::Duration time = Must(tools::StreamCheckpoint(*runtime, checkpoint)).time;
  if (check && runtime->checker()->races() > 0) Die(absl::DataLossError("stream has a race"));
  return absl::ToDoubleSeconds(time);
}

// `slowdown` is stream's time with the checker over its time without. A disk's speed drifts, so
// each turn gives a ratio, and the two take turns to go first.
void BM_StreamChecked(benchmark::State& state) {
  std::string folder = Environment("TMPDIR", "/var/tmp") + "/tidegate-bench-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) Die(absl::ErrnoToStatus(errno, folder));
  const absl::Cleanup remove = [&] {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  };
  Must(tools::WriteSyntheticCheckpoint(folder));
  const Checkpoint checkpoint = Must(Checkpoint::Open(folder));
  SecondsToStream(checkpoint, false);  // The first read waits for the writing to end.

  std::vector<double> ratios;
  while (state.KeepRunning()) {
    const bool check_first = ratios.size() % 2 == 0;
    const double first = SecondsToStream(checkpoint, check_first);
    const double second = SecondsToStream(checkpoint, !check_first);
    ratios.push_back(check_first ? first / second : second / first);
    state.SetIterationTime(check_first ? first : second);
  }
  state.counters["slowdown"] = Median(ratios);
}
BENCHMARK(BM_StreamChecked)->Iterations(15)->UseManualTime()->Unit(benchmark::kMillisecond);

// One allocation, one declared write and one free, under the checker.
void BM_AllocateWriteFreeChecked(benchmark::State& state) {
  const auto runtime = OpenRuntime({.check = true});
  const Stream stream = Must(runtime->NewStream("checked"));
  const BesideMutex timer(state);
  while (state.KeepRunning()) {
    const Allocation block = Must(runtime->pool().Allocate(4_KiB, stream, {.label = "block"}));
    DeclareWrite(runtime->backend(), stream.handle(), block.data(), block.size());
    Must(runtime->pool().Free(block));
  }
}
BENCHMARK(BM_AllocateWriteFreeChecked);

}  // namespace
}  // namespace tidegate::bench
