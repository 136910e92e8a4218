// Moves a parameter's values or moments between the caller and wherever they live, a piece at a
// time.

#ifndef TIDEGATE_TRAINING_INTERNAL_STATE_IO_H_
#define TIDEGATE_TRAINING_INTERNAL_STATE_IO_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/training/internal/parameter_store.h"
#include "tidegate/training/step_builder.h"

namespace tidegate::internal {

// Thread-compatible. Both methods REQUIRE that no update is waiting to be applied.
class StateIo {
 public:
  using Source = absl::FunctionRef<absl::Status(std::span<float>)>;
  using Sink = absl::FunctionRef<absl::Status(std::span<const float>)>;

  StateIo(std::shared_ptr<SyncManager> sync, const Stream& stream, Offloader& offloader)
      : sync_(std::move(sync)), stream_(stream), offloader_(offloader) {}

  absl::Status Import(StoredParameter& parameter, StateKind kind, Source source);
  absl::Status Export(const StoredParameter& parameter, StateKind kind, Sink sink);

 private:
  // A run of elements that one lease reaches: as fp32, as bf16 from `bf16_first` on, or both.
  struct Stretch {
    size_t count = 0;
    std::optional<StorageId> fp32;
    std::optional<StorageId> bf16;
    size_t bf16_first = 0;
  };

  static std::vector<Stretch> StretchesOf(const StoredParameter& parameter, StateKind kind);
  absl::StatusOr<Lease> Acquire(const StoredParameter& parameter, const Stretch& stretch,
                                LeaseAccess access);
  absl::Status ImportStretch(const StoredParameter& parameter, const Stretch& stretch,
                             Source source);
  absl::Status ImportAtHome(StoredParameter& parameter, StateKind kind, Source source);
  // It returns once the bytes have arrived.
  absl::Status CopyNow(void* to, const void* from, size_t bytes);

  const std::shared_ptr<SyncManager> sync_;
  const Stream stream_;
  Offloader& offloader_;
  std::map<std::vector<StorageId>, UnitId> units_;
  // One piece, on its way.
  std::vector<float> floats_;
  std::vector<uint16_t> halves_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_STATE_IO_H_
