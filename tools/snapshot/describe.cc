#include "tidegate/tools/snapshot/describe.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tidegate::tools {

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

}  // namespace tidegate::tools
