#include "tidegate/tools/checkpoint/plan_command.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/runtime/device_choice.h"
#include "tidegate/tools/checkpoint/layered_model.h"
#include "tidegate/tools/cli/recording.h"

namespace tidegate::tools {
namespace {

struct Placement {
  Report::List resident;
  Report::List streamed;
  // The bytes loaded in each pass, without the padding that the plan's own figures count.
  Bytes moved;
};

Placement Place(const LayeredModel& model, const Plan& plan) {
  Placement placement;
  for (const Unit& layer : model.layers) {
    Bytes moved;
    for (const StorageId tensor : layer.reads) {
      const auto index = static_cast<size_t>(tensor);
      if (!plan.resident[index]) moved += model.tensors[index]->data.length;
    }
    (moved > 0_B ? placement.streamed : placement.resident).push_back(layer.name);
    placement.moved += moved;
  }
  return placement;
}

// Adds the names to the summary, wrapped to the width of a screen.
void List(const Report::List& names, Report& report) {
  constexpr size_t kWidth = 70;
  constexpr size_t kMostNames = 200;
  std::string line;
  for (size_t i = 0; i < std::min(names.size(), kMostNames); ++i) {
    if (!line.empty() && line.size() + 1 + names[i].size() > kWidth)
      report.lines.emplace_back("", std::exchange(line, ""));
    absl::StrAppend(&line, line.empty() ? "" : " ", names[i]);
  }
  if (!line.empty()) report.lines.emplace_back("", line);
  if (names.size() > kMostNames) {
    report.lines.emplace_back(
        "", absl::StrCat("and ", names.size() - kMostNames, " more, which --json lists"));
  }
}

std::string DescribeStreaming(const Placement& placement, const Plan& plan) {
  if (placement.streamed.empty()) return "nothing: it all fits";
  return absl::StrCat(Count(placement.streamed.size(), "layer"), " through ", plan.streaming_area,
                      plan.prefetch_depth == 0
                          ? ", with none sure to load ahead"
                          : absl::StrCat(", with at least ", plan.prefetch_depth, " loaded ahead"));
}

absl::StatusOr<Report> Run(const PlanArguments& arguments, const std::optional<Tracer>& tracer) {
  TG_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(arguments.model));
  TG_ASSIGN_OR_RETURN(const DeviceChoice choice, ChooseDevice(arguments.device));
  TG_ASSIGN_OR_RETURN(const DeviceInfo device, choice.backend->DescribeDevice(choice.device));
  const LayeredModel model = LayeredModel::Of(checkpoint);
  // A budget that was given may be meant for another machine.
  const bool given = arguments.budget != Bytes::Unlimited();
  const Bytes budget = given ? arguments.budget : device.memory;
  TG_ASSIGN_OR_RETURN(const Plan plan, model.PlanFor(budget, device.granule));
  TG_RETURN_IF_ERROR(given ? model.CheckFits(plan, budget, device.granule)
                           : model.CheckFits(plan, device));
  const Placement placement = Place(model, plan);

  Report report = Report::For(device, choice.note);
  report.AddCheck(false);
  report.fields["bytes"] = checkpoint.size().count();
  report.fields["layers"] = model.layers.size();
  report.fields["budget_bytes"] = budget.count();
  report.fields["resident"] = placement.resident;
  report.fields["streamed"] = placement.streamed;
  report.fields["resident_bytes"] = plan.resident_bytes.count();
  report.fields["streaming_area_bytes"] = plan.streaming_area.count();
  report.fields["prefetch_depth"] = plan.prefetch_depth;
  report.fields["moved_bytes_per_pass"] = placement.moved.count();
  report.fields["smallest_budget_bytes"] = plan.smallest_budget.count();
  report.fields["overlap_budget_bytes"] = plan.overlap_budget.count();
  report.fields["resident_budget_bytes"] = plan.resident_budget.count();

  auto& lines = report.lines;
  lines.emplace_back(
      "model",
      absl::StrFormat("%s: %v, %s in %s", arguments.model, checkpoint.size(),
                      Count(model.tensors.size(), "tensor"), Count(model.layers.size(), "layer")));
  const char* const excess = budget > device.memory ? ", more than this device has" : "";
  lines.emplace_back("budget", absl::StrCat(budget, given ? excess : ", all of the device"));
  lines.emplace_back("resident", absl::StrCat(Count(placement.resident.size(), "layer"), " in ",
                                              plan.resident_bytes));
  List(placement.resident, report);
  lines.emplace_back("streamed", DescribeStreaming(placement, plan));
  List(placement.streamed, report);
  lines.emplace_back("moved", absl::StrCat(placement.moved, " in each pass after the first"));
  lines.emplace_back(
      "smallest", absl::StrFormat("%v works; from %v loads overlap compute; from %v nothing moves",
                                  plan.smallest_budget, plan.overlap_budget, plan.resident_budget));
  if (tracer) lines.emplace_back("note", "a plan runs nothing, so nothing was recorded");
  return report;
}

}  // namespace

absl::StatusOr<Report> RunPlan(const PlanArguments& arguments) {
  return RunAndRecord(arguments, {.files = {arguments.model}},
                      [&](const std::optional<Tracer>& tracer) { return Run(arguments, tracer); });
}

}  // namespace tidegate::tools
