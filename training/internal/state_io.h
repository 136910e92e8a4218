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
  // A range of elements that one lease covers. They are stored as fp32, as bf16 from index
  // `bf16_first` on, or as both.
  struct ElementRange {
    size_t count = 0;
    std::optional<StorageId> fp32;
    std::optional<StorageId> bf16;
    size_t bf16_first = 0;
  };

  static std::vector<ElementRange> RangesOf(const StoredParameter& parameter, StateKind kind);
  absl::StatusOr<Lease> Acquire(const StoredParameter& parameter, const ElementRange& range,
                                LeaseAccess access);
  absl::Status ImportRange(const StoredParameter& parameter, const ElementRange& range,
                           Source source);
  absl::Status ImportAtHome(StoredParameter& parameter, StateKind kind, Source source);
  // Copies, and returns once the bytes have arrived.
  absl::Status CopyNow(void* to, const void* from, size_t bytes);

  const std::shared_ptr<SyncManager> sync_;
  const Stream stream_;
  Offloader& offloader_;
  std::map<std::vector<StorageId>, UnitId> units_;
  // Staging for the piece that is being moved.
  std::vector<float> floats_;
  std::vector<uint16_t> halves_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_TRAINING_INTERNAL_STATE_IO_H_
