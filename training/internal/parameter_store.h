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

// A trainable parameter, when the optimizer runs at home. The buffers are its storages' homes.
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
  // Until then they are zero, and their storages are empty.
  bool has_first_moment = false;
  bool has_second_moment = false;
  // The committed one included.
  int64_t updates = 0;
  std::optional<AdamWStep> committed;
  size_t slices_applied = 0;
};

// How many elements it has, or why its shape is impossible.
absl::StatusOr<size_t> CountOf(const ParameterInfo& info);

absl::Status NoValue(const StoredParameter& parameter);

class ParameterStore {
 public:
  // `options.weights` is settled. kHome is not given where the device is the host.
  static absl::StatusOr<std::unique_ptr<ParameterStore>> Create(
      Runtime& runtime, const Stream& stream, std::span<const ParameterInfo> parameters,
      const StepOptions& options);

  ParameterStore(Backend& backend, const Stream& stream, AdamW adamw, Offloader offloader,
                 OptimizerOptions optimizer);

  Offloader& offloader() { return offloader_; }
  const AdamW& adamw() const { return adamw_; }

  size_t size() const { return places_.size(); }
  StoredParameter& operator[](size_t index) { return parameters_[places_[index]]; }
  // Each tied group once.
  std::span<StoredParameter> distinct() { return parameters_; }

  // REQUIRES: its gradient is final.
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
  // By the model's index.
  std::vector<size_t> places_;
  // Last, because it uses the parameters' homes until it is gone.
  Offloader offloader_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_PARAMETER_STORE_H_
