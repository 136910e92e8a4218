#include "tidegate/training/internal/throughput_report.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "nlohmann/json.hpp"

namespace tidegate::internal {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kFormat = 1;

Json ToJson(const ThroughputStep& record, size_t step, bool warmup) {
  Json batches = Json::array();
  for (const BatchSummary& batch : record.batches) {
    batches.push_back({{"rows", batch.rows},
                       {"length", batch.length},
                       {"tokens", batch.tokens},
                       {"checksum", batch.checksum}});
  }
  return {{"step", step},
          {"warmup", warmup},
          {"seconds", record.seconds},
          {"loader_seconds", absl::ToDoubleSeconds(record.loader_wait)},
          {"batches", std::move(batches)},
          {"counters", record.counters}};
}

Json ToJson(const ThroughputResult& result, const ThroughputOptions& options) {
  Json json = {{"variant", result.variant}, {"batch_size", result.batch_size}};
  if (result.status.ok()) {
    json["status"] = "complete";
  } else {
    json["status"] = absl::IsResourceExhausted(result.status) ? "out_of_memory" : "failed";
    json["error"] = result.status.message();
  }
  json["warmup_seconds"] = result.warmup_seconds;
  if (const std::optional<ThroughputFigures>& figures = result.figures) {
    json["measured_seconds"] = figures->measured_seconds;
    json["tokens_per_second"] = figures->tokens_per_second;
    json["samples_per_second"] = figures->samples_per_second;
    json["median_step_seconds"] = figures->median_step_seconds;
    json["p95_step_seconds"] = figures->p95_step_seconds;
    json["loader_wait_fraction"] = figures->loader_wait_fraction;
    json["padding_fraction"] = figures->padding_fraction;
    json["shape_counts"] = figures->shape_counts;
    json["counter_means"] = figures->counter_means;
    if (figures->speedup_over_eager) json["speedup_over_eager"] = *figures->speedup_over_eager;
  }
  if (result.peaks) {
    json["peak_allocated_bytes"] = result.peaks->allocated.count();
    json["peak_reserved_bytes"] = result.peaks->reserved.count();
  }
  Json& steps = json["steps"] = Json::array();
  for (size_t i = 0; i < result.steps.size(); ++i) {
    steps.push_back(ToJson(result.steps[i], i, std::cmp_less(i, options.warmup)));
  }
  return json;
}

std::string Render(const ThroughputOptions& options, std::span<const ThroughputResult> results,
                   const std::optional<absl::Status>& outcome) {
  Json json = {{"format", kFormat}, {"status", "running"}};
  if (outcome) json["status"] = outcome->ok() ? "complete" : "failed";
  if (outcome && !outcome->ok()) json["error"] = outcome->message();
  json["versions"] = options.versions;
  json["device"] = options.device;
  json["device_throughput_measured"] = options.uses_device;
  json["timing"] = absl::StrCat(
      options.uses_device
          ? "A step is timed from asking for its batch until the device is done."
          : "No device throughput was measured. A step is the time taken to read its batch.",
      " Set-up is not timed. Rates and percentiles leave out the warm-up.");
  json["warmup_steps"] = options.warmup;
  json["measured_steps"] = options.steps;
  Json& list = json["results"] = Json::array();
  for (const ThroughputResult& result : results) list.push_back(ToJson(result, options));
  // An error may quote a path that is not UTF-8.
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Fails if the draft exists.
std::error_code WriteDraft(const fs::path& draft, std::string_view text) {
  std::FILE* file = std::fopen(draft.c_str(), "wxe");
  if (file == nullptr) return {errno, std::generic_category()};
  const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
                       std::fflush(file) == 0 && fsync(fileno(file)) == 0;
  const std::error_code error(written ? 0 : errno, std::generic_category());
  std::fclose(file);
  if (error) unlink(draft.c_str());
  return error;
}

fs::path ReportPath(const ThroughputOptions& options) {
  return fs::path(options.output) / "report.json";
}

absl::Status CannotWrite(const ThroughputOptions& options, const std::error_code& error) {
  return absl::UnavailableError(
      absl::StrCat(ReportPath(options).string(), ": cannot write: ", error.message()));
}

absl::Status NotFresh(const ThroughputOptions& options) {
  return absl::InvalidArgumentError(absl::StrCat(
      options.output, ": the output folder is not empty. Give a fresh one; nothing was changed."));
}

}  // namespace

absl::Status BeginThroughputReport(const ThroughputOptions& options) {
  std::error_code error;
  fs::create_directories(options.output, error);
  const bool empty = !error && fs::is_empty(options.output, error);
  if (error) {
    return absl::InvalidArgumentError(
        absl::StrCat(options.output, ": cannot be the output folder: ", error.message()));
  }
  if (!empty) return NotFresh(options);

  // The draft file acts as a lock: the run that creates it, and then finds no report, owns the
  // folder.
  const fs::path draft = ReportPath(options) += ".first";
  error = WriteDraft(draft, Render(options, {}, std::nullopt));
  if (error == std::errc::file_exists) return NotFresh(options);
  if (!error && fs::exists(ReportPath(options), error)) {
    unlink(draft.c_str());
    return NotFresh(options);
  }
  if (!error) fs::rename(draft, ReportPath(options), error);
  return error ? CannotWrite(options, error) : absl::OkStatus();
}

absl::Status RewriteThroughputReport(const ThroughputOptions& options,
                                     std::span<const ThroughputResult> results,
                                     const std::optional<absl::Status>& outcome) {
  // This draft has a different name from the first, which another run may have just created on its
  // way to being refused.
  const fs::path draft = ReportPath(options) += ".next";
  std::error_code error = WriteDraft(draft, Render(options, results, outcome));
  if (!error) fs::rename(draft, ReportPath(options), error);
  return error ? CannotWrite(options, error) : absl::OkStatus();
}

}  // namespace tidegate::internal
