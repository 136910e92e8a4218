#include "tidegate/tools/training/throughput_command.h"

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "oneapi/dnnl/dnnl.h"
#include "tidegate/base/status.h"
#include "tidegate/base/version.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/cli/race_error.h"
#include "tidegate/tools/cli/recording.h"
#include "tidegate/tools/cli/terminal.h"
#include "tidegate/tools/training/interrupt.h"
#include "tidegate/tools/training/throughput_variants.h"
#include "tidegate/training/throughput.h"

namespace tidegate::tools {
namespace {

std::map<std::string, std::string> Versions() {
  const dnnl_version_t& dnnl = *dnnl_version();
  return {{"tidegate", std::string(kVersion)},
          {"onednn", absl::StrCat(dnnl.major, ".", dnnl.minor, ".", dnnl.patch)},
          {"compiler", __VERSION__}};
}

std::vector<ThroughputVariant> Variants(const ThroughputArguments& arguments, const Config& config,
                                        const std::optional<Tracer>& tracer, Runtime& runtime) {
  if (arguments.plan_only) return {LoaderOnlyVariant(config, runtime.arena())};
  const SessionOptions options = {arguments.device, arguments.budget, arguments.check, tracer};
  if (arguments.budget == Bytes::Unlimited()) return {EagerVariant(config, options)};
  return {EagerVariant(config, options), OffloadedVariant(config, options)};
}

std::string Describe(const ThroughputResult& result) {
  if (!result.figures) return absl::StrCat("out of memory: ", result.status.message());
  const ThroughputFigures& figures = *result.figures;
  std::string text =
      absl::StrFormat("%.0f tokens/s, median %.4g ms, p95 %.4g ms", figures.tokens_per_second,
                      figures.median_step_seconds * 1e3, figures.p95_step_seconds * 1e3);
  if (result.peaks) absl::StrAppend(&text, ", peak ", result.peaks->reserved);
  if (figures.speedup_over_eager && result.variant != "eager") {
    absl::StrAppendFormat(&text, ", %.2f x eager's speed", *figures.speedup_over_eager);
  }
  return text;
}

absl::StatusOr<Report> Run(const ThroughputArguments& arguments, Config config,
                           const std::optional<Tracer>& tracer) {
  TG_RETURN_IF_ERROR(ModelConfigOf(config).status());
  // "auto" means the host, where the model's kernels run.
  TG_ASSIGN_OR_RETURN(
      const std::unique_ptr<Runtime> runtime,
      Runtime::Open(absl::EqualsIgnoreCase(arguments.device, "auto") ? "host" : arguments.device,
                    {.check = arguments.check, .tracer = tracer}));
  const DeviceInfo& device = runtime->device_info();

  const DeferInterrupt interrupt;
  ProgressBar bar("measuring");
  ThroughputOptions options = {
      .output = arguments.output,
      .batch_sizes = arguments.batch_sizes,
      .device = absl::StrCat(device.name, " (", device.description, ")"),
      .versions = Versions(),
      .uses_device = !arguments.plan_only,
      .on_progress = [&bar](double done) {
        bar.Update(done);
        return DeferInterrupt::requested() ? absl::CancelledError("interrupted") : absl::OkStatus();
      }};
  if (options.batch_sizes.empty()) options.batch_sizes = {static_cast<int>(config.batch_size)};
  options.warmup = arguments.warmup.value_or(options.warmup);
  options.steps = arguments.steps.value_or(options.steps);
  config.num_workers = arguments.workers.value_or(config.num_workers);
  // With no max_steps the run would end with its last epoch, and cut a measured step short.
  config.max_steps = config.max_steps.value_or(options.warmup + options.steps);
  TG_ASSIGN_OR_RETURN(const std::vector<ThroughputResult> results,
                      MeasureThroughput(Variants(arguments, config, tracer, *runtime), options));
  TG_RETURN_IF_ERROR(FailOnRaces(*runtime));

  const std::string path = std::filesystem::path(arguments.output) / "report.json";
  Report report = Report::For(device, runtime->device_note());
  report.fields["status"] = std::string("complete");
  report.fields["report"] = path;
  report.fields["device_throughput_measured"] = options.uses_device;
  for (const ThroughputResult& result : results) {
    report.lines.emplace_back(absl::StrCat("batch ", result.batch_size, " "),
                              absl::StrCat(result.variant, ": ", Describe(result)));
  }
  if (arguments.plan_only) report.lines.emplace_back("", "no device throughput was measured");
  report.lines.emplace_back("report", path);
  report.AddCheck(runtime->checker() != nullptr);
  return report;
}

}  // namespace

absl::StatusOr<Report> RunThroughput(const ThroughputArguments& arguments) {
  TG_ASSIGN_OR_RETURN(const Config config, ReadConfig(arguments.config));
  const RunPaths paths{
      .files = {arguments.config, config.data_path, arguments.output + "/report.json"},
      .output_folder = arguments.output};
  return RunAndRecord(arguments, paths, [&](const std::optional<Tracer>& tracer) {
    return Run(arguments, config, tracer);
  });
}

}  // namespace tidegate::tools
