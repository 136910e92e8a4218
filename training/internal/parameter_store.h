// A model's parameters with their gradients and optimizer state: where they live, and their update.
//
// An update is committed at the end of a step and applied later, one parameter at a time. Every
// method takes any index of the model's, tied or not. Thread-compatible.

#ifndef TIDEGATE_TRAINING_INTERNAL_PARAMETER_STORE_H_
#define TIDEGATE_TRAINING_INTERNAL_PARAMETER_STORE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/offloader.h"
#include "tidegate/training/adamw.h"
#include "tidegate/training/parameter.h"
#include "tidegate/training/step_options.h"

namespace tidegate::internal {

// Part of a trainable parameter's optimizer state, when the optimizer runs on the device.
struct StateSlice {
  size_t first = 0;
  size_t count = 0;
  StorageId first_moment{};
  StorageId second_moment{};
  // In fp32 the value is its own master.
  std::optional<StorageId> master;
  UnitId update{};
};

// The state of a trainable parameter when the optimizer runs on the host. `value` and `gradient`
// are the homes of its two storages.
struct StateAtHome {
  HostBuffer value;
  HostBuffer gradient;
  std::vector<float> master;
  std::vector<float> first_moment;
  std::vector<float> second_moment;
};

struct StoredParameter {
  bool trainable() const { return role == ParameterInfo::Role::kTrainable; }

  std::string name;
  ParameterInfo::Role role = ParameterInfo::Role::kTrainable;
  size_t count = 0;
  bool bf16 = false;
  bool from_file = false;
  double weight_decay = 0;

  StorageId value{};
  StorageId gradient{};
  std::vector<StateSlice> slices;
  std::optional<StateAtHome> home;

  bool has_value = false;
  // A moment counts as zero, and its storages are empty, until its flag is set.
  bool has_first_moment = false;
  bool has_second_moment = false;
  // The number of updates so far, including one that is committed and not yet applied.
  int64_t updates = 0;
  std::optional<AdamWStep> committed;
  size_t slices_applied = 0;
};

// Returns the number of the parameter's elements, or an error if its shape is impossible.
absl::StatusOr<size_t> CountOf(const ParameterInfo& info);

absl::Status NoValue(const StoredParameter& parameter);

class ParameterStore {
 public:
  // `options` must come from ChoosePlacement(), which never gives kHome where the device is the
  // host.
  static absl::StatusOr<std::unique_ptr<ParameterStore>> Create(
      Runtime& runtime, const Stream& stream, std::span<const ParameterInfo> parameters,
      const StepOptions& options);

  ParameterStore(Backend& backend, const Stream& stream, AdamW adamw, Offloader offloader,
                 OptimizerOptions optimizer);

  Offloader& offloader() { return offloader_; }
  const AdamW& adamw() const { return adamw_; }

  size_t size() const { return indices_.size(); }
  StoredParameter& operator[](size_t index) { return parameters_[indices_[index]]; }
  // All parameters, with each group of tied ones listed once.
  std::span<StoredParameter> distinct() { return parameters_; }

  // Fixes the settings of the parameter's update, which Apply() carries out later. REQUIRES: its
  // gradient is final.
  absl::Status Commit(StoredParameter& parameter, double learning_rate, float clip_factor);
  // Submits the committed update, if there is one. After an error it can go on where it stopped.
  absl::Status Apply(StoredParameter& parameter);
  absl::Status ApplyAll();

 private:
  absl::Status Add(Runtime& runtime, const ParameterInfo& info, const StepOptions& options);
  absl::Status AddSlices(StoredParameter& parameter, Bytes slice);
  absl::Status AddAtHome(Runtime& runtime, StoredParameter& parameter);
  absl::Status ApplySlice(StoredParameter& parameter, const StateSlice& slice);
  absl::Status ApplyAtHome(StoredParameter& parameter);

  Backend& backend_;
  const Stream stream_;
  const AdamW adamw_;
  const OptimizerOptions optimizer_;
  std::vector<StoredParameter> parameters_;
  // Maps the model's index of a parameter to its index in `parameters_`.
  std::vector<size_t> indices_;
  // Declared last, so that it is destroyed before the parameters' homes, which it uses.
  Offloader offloader_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_PARAMETER_STORE_H_
