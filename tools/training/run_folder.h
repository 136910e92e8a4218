// The folder of one run: its metrics, the place of its checkpoint, and a lock against any other
// process. The lock goes with the process, however that ends. Thread-compatible.

#ifndef TIDEGATE_TOOLS_TRAINING_RUN_FOLDER_H_
#define TIDEGATE_TOOLS_TRAINING_RUN_FOLDER_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace tidegate::tools {

class RunFolder {
 public:
  // kInvalidArgument if a new run would overwrite anything at `path`. It changes nothing.
  static absl::Status CheckUnused(const std::string& path);
  // For a new run. Creates the folder and its parents if need be.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Create(const std::string& path);
  // kNotFound if the folder has no checkpoint.
  static absl::StatusOr<std::unique_ptr<RunFolder>> Reopen(const std::string& path);

  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  const std::string& path() const { return path_; }
  std::string checkpoint() const;

  // Drops what a process that was killed left past its checkpoint: later metrics, and the files
  // that it had not finished.
  absl::Status RewindTo(int64_t steps);

  // `line` is a JSON object whose first field is "step".
  absl::Status AppendMetrics(std::string_view line);
  // Call it before a checkpoint, so that a power cut cannot leave a gap in the metrics.
  absl::Status SyncMetrics();

 private:
  RunFolder(std::string path, int metrics) : path_(std::move(path)), metrics_(metrics) {}

  static absl::StatusOr<std::unique_ptr<RunFolder>> Lock(const std::string& path);

  const std::string path_;
  // The file is never replaced, so it also carries the lock.
  const int metrics_;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_RUN_FOLDER_H_
