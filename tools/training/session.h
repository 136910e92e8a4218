// Opens what a config describes (the runtime, the loader, the model and its StepBuilder), and
// trains one step at a time.
//
// It writes no files. One thread at a time may use it.

#ifndef TIDEGATE_TOOLS_TRAINING_SESSION_H_
#define TIDEGATE_TOOLS_TRAINING_SESSION_H_

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/runtime/runtime.h"
#include "tidegate/tools/training/config.h"
#include "tidegate/training/gpt2/gpt2.h"
#include "tidegate/training/loader.h"
#include "tidegate/training/schedule.h"
#include "tidegate/training/step_builder.h"

namespace tidegate::tools {

// These two read the model's config.json, if it has one, but no weights. They check the config
// against it.
absl::StatusOr<Gpt2Config> ModelConfigOf(const Config& config);
absl::StatusOr<LoaderOptions> LoaderOptionsOf(const Config& config);

struct SessionOptions {
  // "auto" is the host, which is where the model's kernels run.
  std::string device = "auto";
  Bytes budget = Bytes::Unlimited();
  bool check = false;
  std::optional<Tracer> tracer;
};

struct StepRecord {
  struct Batch {
    int rows = 0;
    int length = 0;
    // These two are as in LoadedBatch.
    int64_t tokens = 0;
    uint32_t checksum = 0;
  };

  // Counted from 0.
  int64_t step = 0;
  double learning_rate = 0;
  StepResult result;
  // One for each micro-batch.
  std::vector<Batch> batches;
  absl::Duration loader_wait;
};

// How far a run has come.
struct Progress {
  int64_t steps = 0;
  int64_t batches = 0;
};

class Session {
 public:
  // The model has no weights yet: call LoadFirstWeights(), or restore a checkpoint.
  static absl::StatusOr<std::unique_ptr<Session>> Open(const Config& config,
                                                       const SessionOptions& options);

  // Loads the weights of model.checkpoint, or else draws them from the seed.
  absl::Status LoadFirstWeights();

  // It may go on past the schedule's end. The update is put off: see StepBuilder::Finish(). After
  // an error the progress is as it was.
  absl::StatusOr<StepRecord> Step();

  Progress progress() const { return progress_; }
  absl::Status Seek(Progress progress);
  // How many batches this many steps take.
  int64_t BatchesIn(int64_t steps) const;

  const Config& config() const { return config_; }
  // Its max_steps is the length of the run, even if the config counts epochs.
  const ScheduleOptions& schedule() const { return schedule_; }
  Runtime& runtime() const { return *runtime_; }
  const Loader& loader() const { return *loader_; }
  const Gpt2& model() const { return *model_; }
  StepBuilder& builder() const { return *builder_; }

 private:
  explicit Session(Config config) : config_(std::move(config)) {}

  absl::Status OpenData(const Gpt2Config& model);
  absl::Status OpenModel(const Gpt2Config& model);

  const Config config_;
  ScheduleOptions schedule_;
  Progress progress_;
  // Each of these may use those declared before it, so their order matters.
  std::unique_ptr<Runtime> runtime_;
  std::unique_ptr<Loader> loader_;
  std::unique_ptr<Gpt2> model_;
  std::unique_ptr<StepBuilder> builder_;
};

}  // namespace tidegate::tools

#endif  // TIDEGATE_TOOLS_TRAINING_SESSION_H_
