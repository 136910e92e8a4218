#include "tidegate/tools/checkpoint/stream_command.h"

#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/checkpoint/stream_checkpoint.h"
#include "tidegate/tools/cli/race_error.h"
#include "tidegate/tools/cli/recording.h"
#include "tidegate/tools/cli/terminal.h"

namespace tidegate::tools {
namespace {

std::string DescribeOverlap(const StreamResult& result, const DeviceInfo& device) {
  if (result.overlapped) {
    return absl::StrCat("loads ran beside checksums; one layer at a time would fit in ",
                        result.smallest_budget);
  }
  if (result.layers == 0) return "none: there is nothing to load";
  if (result.layers == 1) return "none: there is only one layer to load";
  if (result.overlap_budget > device.memory) {
    return absl::StrCat("none: one layer at a time; two need ", result.overlap_budget, ", and ",
                        device.name, " has ", device.memory);
  }
  return absl::StrCat("none: one layer at a time; a budget of ", result.overlap_budget,
                      " would hold two");
}

Report Describe(const StreamArguments& arguments, const Checkpoint& checkpoint, Runtime& runtime,
                const StreamResult& result) {
  const Bytes device_peak = runtime.pool().stats().peak_reserved;
  const Bytes host_peak = runtime.arena().stats().peak_reserved;
  const double seconds = absl::ToDoubleSeconds(result.time);
  Report::Table crcs;
  for (size_t i = 0; i < result.crcs.size(); ++i)
    crcs[checkpoint.tensors()[i].name] = result.crcs[i];

  Report report = Report::For(runtime.device_info(), runtime.device_note());
  report.fields["tensors"] = std::move(crcs);
  report.fields["bytes"] = checkpoint.size().count();
  report.fields["seconds"] = seconds;
  report.fields["peak_device_bytes"] = device_peak.count();
  report.fields["peak_host_bytes"] = host_peak.count();
  report.fields["moved_bytes"] = result.moved.count();
  report.fields["layers"] = result.layers;
  report.fields["overlapped"] = result.overlapped;
  report.fields["smallest_budget_bytes"] = result.smallest_budget.count();

  const double speed = seconds > 0 ? static_cast<double>(result.moved.count()) / seconds / 1e9 : 0;
  report.lines.insert(
      report.lines.end(),
      {{"model",
        absl::StrFormat("%s: %v, %s in %s", arguments.model, checkpoint.size(),
                        Count(result.crcs.size(), "tensor"), Count(result.layers, "layer"))},
       {"streamed",
        absl::StrFormat("%v in %.3f s (%.2f GB/s), %s the page cache", result.moved, seconds, speed,
                        result.bypassed_cache ? "bypassing" : "through")},
       {"memory", absl::StrFormat("at most %v on the device (budget %v) and %v of host staging",
                                  device_peak, arguments.budget, host_peak)},
       {"overlap", DescribeOverlap(result, runtime.device_info())}});
  if (result.layers > 0) report.AddVerdict(result.verdict);
  report.AddCheck(runtime.checker() != nullptr);
  return report;
}

absl::StatusOr<Report> Run(const StreamArguments& arguments, const std::optional<Tracer>& tracer) {
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(arguments.model));
  TG_ASSIGN_OR_RETURN(
      const std::unique_ptr<Runtime> runtime,
      Runtime::Open(arguments.device,
                    {.budget = arguments.budget, .check = arguments.check, .tracer = tracer}));
  ProgressBar bar("streaming");
  const double total =
      static_cast<double>(checkpoint.size().count()) * static_cast<double>(arguments.passes);
  const auto progress = [&](Bytes done) {
    if (total > 0) bar.Update(static_cast<double>(done.count()) / total);
  };
  TG_ASSIGN_OR_RETURN(
      const StreamResult result,
      StreamCheckpoint(*runtime, checkpoint, {.passes = arguments.passes, .progress = progress}));
  TG_RETURN_IF_ERROR(FailOnRaces(*runtime));
  return Describe(arguments, checkpoint, *runtime, result);
}

}  // namespace

absl::StatusOr<Report> RunStream(const StreamArguments& arguments) {
  return RunAndRecord(arguments, {.files = {arguments.model}},
                      [&](const std::optional<Tracer>& tracer) { return Run(arguments, tracer); });
}

}  // namespace tidegate::tools
