#include "tidegate/tools/training/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <thread>

#include "absl/memory/memory.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "tidegate/base/status.h"

namespace tidegate::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMetrics = "metrics.jsonl";
// The checkpoint has a folder of its own, because some programs load every .safetensors file beside
// a model.
constexpr std::string_view kCheckpoint = "checkpoint/state.safetensors";
constexpr std::string_view kModel = "model.safetensors";
constexpr std::string_view kModelConfig = "config.json";

absl::Status Cannot(std::string_view what, const fs::path& path, int error = errno) {
  const bool bad_path = error == ENOTDIR || error == EEXIST || error == EISDIR || error == ELOOP ||
                        error == ENOENT || error == ENAMETOOLONG;
  return {bad_path ? absl::StatusCode::kInvalidArgument : absl::StatusCode::kUnavailable,
          absl::StrCat("cannot ", what, " ", path.string(), ": ",
                       std::generic_category().message(error))};
}

bool Exists(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

// Removes each "<target>.<number>.partial", as an atomic write names its file until it is whole.
void RemovePartials(const fs::path& target) {
  std::error_code error;
  const std::string prefix = target.filename().string() + ".";
  for (const fs::directory_entry& entry : fs::directory_iterator(target.parent_path(), error)) {
    const std::string name = entry.path().filename();
    std::string_view middle = name;
    int number = 0;
    if (absl::ConsumePrefix(&middle, prefix) && absl::ConsumeSuffix(&middle, ".partial") &&
        absl::SimpleAtoi(middle, &number)) {
      fs::remove(entry.path(), error);
    }
  }
}

bool IsLaterStep(std::string_view line, int64_t steps) {
  int64_t step = 0;
  return absl::ConsumePrefix(&line, R"({"step":)") &&
         absl::SimpleAtoi(line.substr(0, line.find(',')), &step) && step >= steps;
}

}  // namespace

absl::Status RunFolder::CheckUnused(const std::string& path) {
  const fs::path folder = path;
  if (Exists(folder / kCheckpoint)) {
    return absl::InvalidArgumentError(absl::StrCat(
        path, " already holds a run. Add --resume to continue it, or choose another --output."));
  }
  for (const std::string_view name : {kMetrics, kModel, kModelConfig}) {
    std::error_code error;
    // A run that was killed before it began leaves no more than this.
    if (!Exists(folder / name) || (name == kMetrics && fs::is_empty(folder / name, error)))
      continue;
    return absl::InvalidArgumentError(absl::StrCat(
        path, " already holds ", name, ", which a run would overwrite. Choose another --output."));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Lock(const std::string& path) {
  const fs::path metrics = fs::path(path) / kMetrics;
  const int descriptor =
      open(metrics.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, DEFFILEMODE);
  if (descriptor < 0) return Cannot("write", metrics);
  std::unique_ptr<RunFolder> folder = absl::WrapUnique(new RunFolder(path, descriptor));
  // A process that has just been killed keeps its lock until its writes have ended.
  for (int attempt = 0; attempt < 40; ++attempt) {
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) return folder;
    if (errno != EWOULDBLOCK) return Cannot("lock", metrics);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return absl::InvalidArgumentError(absl::StrCat("another process is training in ", path,
                                                 ". Stop it, or choose another --output."));
}

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Create(const std::string& path) {
  std::error_code error;
  fs::create_directories((fs::path(path) / kCheckpoint).parent_path(), error);
  if (error) return Cannot("create", path, error.value());
  TG_ASSIGN_OR_RETURN(std::unique_ptr<RunFolder> folder, Lock(path));
  // Check again under the lock, since another process may have begun a run here meanwhile.
  TG_RETURN_IF_ERROR(CheckUnused(path));
  RemovePartials(folder->checkpoint());
  return folder;
}

absl::StatusOr<std::unique_ptr<RunFolder>> RunFolder::Reopen(const std::string& path) {
  if (Exists(fs::path(path) / kCheckpoint)) return Lock(path);
  return absl::NotFoundError(absl::StrCat("there is no run to resume in ", path, ": it has no ",
                                          kCheckpoint, ". Leave out --resume to start one."));
}

RunFolder::~RunFolder() { close(metrics_); }

std::string RunFolder::checkpoint() const { return fs::path(path_) / kCheckpoint; }

absl::Status RunFolder::RewindTo(int64_t steps) {
  for (const std::string_view name : {kCheckpoint, kModel, kModelConfig}) {
    RemovePartials(fs::path(path_) / name);
  }
  const fs::path metrics = fs::path(path_) / kMetrics;
  std::ifstream file(metrics, std::ios::binary);
  off_t kept = 0;
  std::string line;
  // A line with no end was cut short.
  for (int64_t lines = 0; lines < steps; ++lines) {
    if (!std::getline(file, line) || file.eof() || IsLaterStep(line, steps)) break;
    kept += std::ssize(line) + 1;
  }
  if (!file.is_open() || file.bad()) return Cannot("read", metrics);
  return ftruncate(metrics_, kept) == 0 ? absl::OkStatus() : Cannot("shorten", metrics);
}

absl::Status RunFolder::AppendMetrics(std::string_view line) {
  const std::string text = absl::StrCat(line, "\n");
  for (std::string_view left = text; !left.empty();) {
    const ssize_t written = write(metrics_, left.data(), left.size());
    if (written < 0 && errno != EINTR) return Cannot("write", fs::path(path_) / kMetrics);
    if (written > 0) left.remove_prefix(static_cast<size_t>(written));
  }
  return absl::OkStatus();
}

absl::Status RunFolder::SyncMetrics() {
  return fsync(metrics_) == 0 ? absl::OkStatus() : Cannot("write", fs::path(path_) / kMetrics);
}

}  // namespace tidegate::tools
