#include "tidegate/tools/recorded_run.h"

#include <array>
#include <filesystem>
#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"
#include "tidegate/base/warning.h"
#include "tidegate/io/atomic_file.h"
#include "tidegate/tools/terminal.h"

namespace tidegate::tools {
namespace {

namespace fs = std::filesystem;
using internal::Quote;

struct File {
  std::string_view flag;
  std::string_view line;
  std::string Arguments::* path;
  absl::Status (Tracer::*write)(const std::string& path) const;
};

constexpr auto kFiles = std::to_array<File>({
    {"--trace", "timeline", &Arguments::trace, &Tracer::WriteTrace},
    {"--snapshot", "snapshot", &Arguments::snapshot, &Tracer::WriteSnapshot},
});

// Neither has to exist.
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

absl::Status CheckWritable(const File& file, const Arguments& arguments) {
  const std::string& path = arguments.*file.path;
  // This spares every file of a model, without knowing which the run will open.
  if (path.ends_with(".safetensors") || path.ends_with(".safetensors.index.json") ||
      fs::path(path).filename() == "config.json")
    return Refuse(file, path, "that is the name of a checkpoint's file. Choose another.");
  // The run makes its own folder, and refuses one that it cannot write to.
  std::error_code error;
  if (IsSame(fs::path(path).parent_path(), arguments.output) &&
      !fs::exists(arguments.output, error))
    return absl::OkStatus();
  const absl::Status opened = internal::AtomicFile(path).Open();
  return opened.ok() ? opened : Refuse(file, path, opened.message());
}

}  // namespace

absl::Status CheckNotRecordedOver(const Arguments& arguments, const std::string& path) {
  for (const File& file : kFiles) {
    if (IsSame(arguments.*file.path, path))
      return Refuse(file, arguments.*file.path, "the run itself uses that file. Choose another.");
  }
  return absl::OkStatus();
}

absl::StatusOr<Report> RunAndRecord(const Command& command, Arguments arguments) {
  TG_RETURN_IF_ERROR(CheckNotRecordedOver(arguments, arguments.input));
  TG_RETURN_IF_ERROR(CheckNotRecordedOver(arguments, arguments.output));
  TG_RETURN_IF_ERROR(CheckNotRecordedOver(arguments, arguments.save_csv));
  if (IsSame(arguments.trace, arguments.snapshot))
    return absl::InvalidArgumentError("--trace and --snapshot need a file each");
  for (const File& file : kFiles) {
    if ((arguments.*file.path).empty()) continue;
    TG_RETURN_IF_ERROR(CheckWritable(file, arguments));
    arguments.tracer.emplace();
  }

  absl::StatusOr<Report> report = command.run(arguments);
  if (!arguments.tracer || absl::IsInvalidArgument(report.status()) ||
      absl::IsNotFound(report.status())) {
    return report;
  }
  for (const File& file : kFiles) {
    const std::string& path = arguments.*file.path;
    if (path.empty()) continue;
    const absl::Status written = (*arguments.tracer.*file.write)(path);
    if (!report.ok()) {
      // The first error is the one that the exit status tells.
      if (!written.ok()) WarnOnStandardError(Printable(written.message()));
    } else if (written.ok()) {
      report->lines.emplace_back(file.line, path);
    } else {
      report = WithContext(written, file.flag);
    }
  }
  return report;
}

}  // namespace tidegate::tools
