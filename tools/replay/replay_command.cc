#include "tidegate/tools/replay/replay_command.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/status.h"
#include "tidegate/device/host/host_backend.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/cli/recording.h"
#include "tidegate/tools/cli/terminal.h"
#include "tidegate/tools/replay/allocation_file.h"
#include "tidegate/tools/replay/replayer.h"

namespace tidegate::tools {
namespace {

double Ratio(double a, uint64_t b) { return b == 0 ? 0 : a / static_cast<double>(b); }

void DescribeSnapshot(const SnapshotFacts& facts, Report& report) {
  report.fields["recorded_device"] = facts.device;
  report.fields["recorded_peak_reserved_bytes"] = facts.peak_reserved.count();
  report.fields["earlier_allocations"] = facts.earlier_blocks;

  report.lines.emplace_back("recorded", absl::StrCat("at most ", facts.peak_reserved,
                                                     " reserved on device ", facts.device));
  if (!facts.has_history) {
    report.lines.emplace_back("history",
                              "none, so only the blocks live at the end were replayed. Call "
                              "torch.cuda.memory._record_memory_history() before the work");
  } else if (facts.earlier_blocks > 0) {
    report.lines.emplace_back(
        "history",
        absl::StrCat("begins with ", Count(facts.earlier_blocks, "block"), " already live"));
  }
  if (!facts.other_devices.empty()) {
    report.lines.emplace_back(
        "skipped",
        absl::StrCat(facts.other_devices.size() == 1 ? "device " : "devices ",
                     absl::StrJoin(facts.other_devices, ", "), "; choose with --recorded-device"));
  }
}

void Describe(const ReplayArguments& arguments, const AllocationList& list,
              const ReplayResult& result, Report& report) {
  const double ns_per_pair = Ratio(absl::ToDoubleNanoseconds(result.time), list.blocks.size());
  report.fields["allocations"] = list.blocks.size();
  report.fields["peak_live_bytes"] = result.peak_live.count();
  report.fields["peak_reserved_bytes"] = result.peak_reserved.count();
  report.fields["ns_per_pair"] = ns_per_pair;
  report.fields["driver_calls"] = result.driver_calls;
  report.fields["streams"] = list.streams;
  report.fields["failed_allocations"] = list.failed_allocations;
  report.fields["verified"] = arguments.verify;

  const double packing =
      Ratio(static_cast<double>(result.peak_live.count()), result.peak_reserved.count());
  report.lines.insert(
      report.lines.end(),
      {{"trace",
        absl::StrFormat("%s: %s on %s", arguments.input, Count(list.blocks.size(), "allocation"),
                        Count(list.streams, "stream"))},
       {"memory",
        absl::StrFormat("at most %v live in %v reserved (%.3f; budget %v)", result.peak_live,
                        result.peak_reserved, packing, arguments.budget)},
       {"speed", absl::StrFormat("%.0f ns to allocate and free%s; %s in pass %d", ns_per_pair,
                                 arguments.verify ? ", with the checks" : "",
                                 Count(result.driver_calls, "driver call"), arguments.passes)}});
  if (list.snapshot) DescribeSnapshot(*list.snapshot, report);
  if (list.failed_allocations > 0) {
    report.lines.emplace_back("skipped", Count(list.failed_allocations, "failed allocation"));
  }
  if (list.totals_line > 0) {
    report.lines.emplace_back("skipped",
                              absl::StrCat("the row of totals on line ", list.totals_line));
  }
  if (arguments.verify) report.lines.emplace_back("verified", "every block kept its pattern");
  report.AddCheck(result.checked);
}

// Only --verify touches the blocks. Without it, the host can stand for a GPU larger than its RAM.
absl::StatusOr<DeviceChoice> ChooseDeviceFor(const ReplayArguments& arguments) {
  TG_ASSIGN_OR_RETURN(DeviceChoice device, ChooseDevice(arguments.device));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, device.backend->DescribeDevice(device.device));
  if (info.host_accessible && !arguments.verify) {
    TG_ASSIGN_OR_RETURN(device.backend,
                        OpenHostBackend({.memory = std::max(info.memory, 1024_GiB)}));
  }
  return device;
}

absl::StatusOr<Report> Run(const ReplayArguments& arguments, const std::optional<Tracer>& tracer) {
  TG_ASSIGN_OR_RETURN(const AllocationList list,
                      ReadAllocations(arguments.input, arguments.recorded_device));
  if (!arguments.save_csv.empty())
    TG_RETURN_IF_ERROR(SaveAllocations(list, arguments.save_csv, arguments.input));
  TG_ASSIGN_OR_RETURN(const DeviceChoice device, ChooseDeviceFor(arguments));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, device.backend->DescribeDevice(device.device));
  ProgressBar bar("replaying");
  TG_ASSIGN_OR_RETURN(const ReplayResult result,
                      ReplayAllocations(device, list,
                                        {.budget = arguments.budget,
                                         .passes = arguments.passes,
                                         .verify = arguments.verify,
                                         .check = arguments.check,
                                         .tracer = tracer,
                                         .progress = [&](double done) { bar.Update(done); }}));
  Report report = Report::For(info, device.note);
  Describe(arguments, list, result, report);
  return report;
}

}  // namespace

absl::StatusOr<Report> RunReplay(const ReplayArguments& arguments) {
  return RunAndRecord(arguments, {.files = {arguments.input, arguments.save_csv}},
                      [&](const std::optional<Tracer>& tracer) { return Run(arguments, tracer); });
}

}  // namespace tidegate::tools
