#include "tidegate/tools/cli/recording.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/base/warning.h"
#include "tidegate/io/atomic_file.h"
#include "tidegate/tools/cli/terminal.h"

namespace tidegate::tools {
namespace {

namespace fs = std::filesystem;
using internal::Quote;

// A file that a recording can be written to.
struct File {
  std::string_view flag;
  // The label of its line in the summary.
  std::string_view label;
  std::string CommonArguments::* path;
  absl::Status (Tracer::*write)(const std::string& path) const;
};

constexpr auto kFiles = std::to_array<File>({
    {"--trace", "timeline", &CommonArguments::timeline, &Tracer::WriteTrace},
    {"--snapshot", "snapshot", &CommonArguments::snapshot, &Tracer::WriteSnapshot},
});

// Whether two paths name one file, which need not exist yet.
bool IsSame(const fs::path& a, const fs::path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code error;
  const auto resolve = [&](const fs::path& path) {
    return fs::weakly_canonical(fs::absolute(path, error), error) / "";
  };
  return fs::equivalent(a, b, error) || (!resolve(a).empty() && resolve(a) == resolve(b));
}

absl::Status Refuse(const File& file, std::string_view path, std::string_view cause) {
  return absl::InvalidArgumentError(absl::StrCat(file.flag, " ", Quote(path), ": ", cause));
}

absl::Status CheckWritable(const File& file, const std::string& path, const RunPaths& paths) {
  const auto is_path = [&](const std::string& used) { return IsSame(path, used); };
  if (is_path(paths.output_folder) || std::ranges::any_of(paths.files, is_path))
    return Refuse(file, path, "the run itself uses that file. Choose another.");
  // Refusing these names protects every file of a model, without knowing which the run will open.
  if (path.ends_with(".safetensors") || path.ends_with(".safetensors.index.json") ||
      path.ends_with(".gguf") || fs::path(path).filename() == "config.json")
    return Refuse(file, path, "that is the name of a checkpoint's file. Choose another.");
  // The run makes its own folder, and refuses one that it cannot write to.
  std::error_code error;
  if (IsSame(fs::path(path).parent_path(), paths.output_folder) &&
      !fs::exists(paths.output_folder, error))
    return absl::OkStatus();
  const absl::Status opened = internal::AtomicFile(path).Open();
  return opened.ok() ? opened : Refuse(file, path, opened.message());
}

}  // namespace

absl::StatusOr<Report> RunAndRecord(
    const CommonArguments& arguments, const RunPaths& paths,
    absl::FunctionRef<absl::StatusOr<Report>(const std::optional<Tracer>& tracer)> run) {
  std::optional<Tracer> tracer;
  if (IsSame(arguments.timeline, arguments.snapshot))
    return absl::InvalidArgumentError("--trace and --snapshot need a file each");
  for (const File& file : kFiles) {
    if ((arguments.*file.path).empty()) continue;
    TG_RETURN_IF_ERROR(CheckWritable(file, arguments.*file.path, paths));
    tracer.emplace();
  }

  absl::StatusOr<Report> report = run(tracer);
  if (!tracer || absl::IsInvalidArgument(report.status()) || absl::IsNotFound(report.status())) {
    return report;
  }
  for (const File& file : kFiles) {
    const std::string& path = arguments.*file.path;
    if (path.empty()) continue;
    const absl::Status written = (*tracer.*file.write)(path);
    if (!report.ok()) {
      // The exit status reports the run's own error, so this one is only a warning.
      if (!written.ok()) WarnOnStandardError(Printable(written.message()));
    } else if (written.ok()) {
      report->lines.emplace_back(file.label, path);
    } else {
      report = WithContext(written, file.flag);
    }
  }
  return report;
}

}  // namespace tidegate::tools
