// `tidegate replay`.

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/command.h"
#include "tidegate/tools/replay_trace.h"
#include "tidegate/tools/snapshot/describe.h"
#include "tidegate/tools/terminal.h"
#include "tidegate/tools/trace.h"

namespace tidegate::tools {
namespace {

double Ratio(double a, uint64_t b) { return b == 0 ? 0 : a / static_cast<double>(b); }

void Describe(const Arguments& arguments, const Trace& trace, const ReplayResult& result,
              Report& report) {
  const double ns_per_pair = Ratio(absl::ToDoubleNanoseconds(result.time), trace.blocks.size());
  report.fields["allocations"] = trace.blocks.size();
  report.fields["peak_live_bytes"] = result.peak_live.count();
  report.fields["peak_reserved_bytes"] = result.peak_reserved.count();
  report.fields["ns_per_pair"] = ns_per_pair;
  report.fields["driver_calls"] = result.driver_calls;
  report.fields["streams"] = trace.streams;
  report.fields["failed_allocations"] = trace.failed_allocations;
  report.fields["verified"] = arguments.verify;

  const double packing =
      Ratio(static_cast<double>(result.peak_live.count()), result.peak_reserved.count());
  report.lines.insert(
      report.lines.end(),
      {{"trace",
        absl::StrFormat("%s: %s on %s", arguments.input, Count(trace.blocks.size(), "allocation"),
                        Count(trace.streams, "stream"))},
       {"memory",
        absl::StrFormat("at most %v live in %v reserved (%.3f; budget %v)", result.peak_live,
                        result.peak_reserved, packing, arguments.budget)},
       {"speed", absl::StrFormat("%.0f ns to allocate and free%s; %s in pass %d", ns_per_pair,
                                 arguments.verify ? ", with the checks" : "",
                                 Count(result.driver_calls, "driver call"), arguments.passes)}});
  if (trace.snapshot) DescribeSnapshot(*trace.snapshot, report);
  if (trace.failed_allocations > 0) {
    report.lines.emplace_back("skipped", Count(trace.failed_allocations, "failed allocation"));
  }
  if (trace.totals_line > 0) {
    report.lines.emplace_back("skipped",
                              absl::StrCat("the row of totals on line ", trace.totals_line));
  }
  if (arguments.verify) report.lines.emplace_back("verified", "every block kept its pattern");
  report.AddCheck(result.checked);
}

// Only --verify touches the blocks. Without it, the host can stand for a GPU larger than its RAM.
absl::StatusOr<DeviceChoice> ChooseDeviceFor(const Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(DeviceChoice device, ChooseDevice(arguments.device));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, device.backend->DescribeDevice(device.device));
  if (info.host_accessible && !arguments.verify) {
    TG_ASSIGN_OR_RETURN(device.backend,
                        OpenHostBackend({.memory = std::max(info.memory, 1024_GiB)}));
  }
  return device;
}

absl::StatusOr<Report> Run(const Arguments& arguments) {
  TG_ASSIGN_OR_RETURN(const Trace trace, ReadTrace(arguments.input, arguments.recorded_device));
  if (!arguments.save_csv.empty())
    TG_RETURN_IF_ERROR(SaveTrace(trace, arguments.save_csv, arguments.input));
  TG_ASSIGN_OR_RETURN(const DeviceChoice device, ChooseDeviceFor(arguments));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, device.backend->DescribeDevice(device.device));
  ProgressBar bar("replaying");
  TG_ASSIGN_OR_RETURN(const ReplayResult result,
                      ReplayTrace(device, trace,
                                  {.budget = arguments.budget,
                                   .passes = arguments.passes,
                                   .verify = arguments.verify,
                                   .check = arguments.check,
                                   .tracer = arguments.tracer,
                                   .progress = [&](double done) { bar.Update(done); }}));
  Report report = Report::For(info, device.note);
  Describe(arguments, trace, result, report);
  return report;
}

constexpr auto kFlags =
    std::to_array<std::string_view>({"--passes", "--verify", "--recorded-device", "--save-csv"});

}  // namespace

constinit const Command kReplayCommand{
    .name = "replay",
    .input = "TRACE",
    .summary = "Run an allocation trace through the pool",
    .details =
        "TRACE is a CSV file with the columns id,lower,upper,size[,stream[,used_on]], or RMM's\n"
        "log, with Thread,Time,Action,Pointer,Size,Stream, or a memory snapshot from\n"
        "torch.cuda.memory._dump_snapshot(). Nothing in its pickle is run.",
    .flags = kFlags,
    .run = Run,
};

}  // namespace tidegate::tools
