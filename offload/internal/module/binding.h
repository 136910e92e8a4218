// Joins a module tree to its Offloader: which storages are in which units, and what is leased now.
//
// The binding owns no lease. Module calls and the tensors given out own them, so a lease lasts
// exactly as long as its users. Thread-compatible.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_BINDING_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_BINDING_H_

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/memory/tensor_context.h"
#include "tidegate/offload/internal/module/leased_blob.h"
#include "tidegate/offload/internal/module/parameter_state.h"
#include "tidegate/offload/offloader.h"

namespace tidegate::internal {

class Binding {
 public:
  Binding(std::shared_ptr<SyncManager> sync, TensorContext tensors, Offloader offloader);

  Offloader& offloader() { return offloader_; }
  // The storages' sizes, in the order of their ids.
  std::vector<Bytes> sizes() const;

  // Adds a storage for the parameter. The source becomes its home, unless the value has to be cast.
  absl::StatusOr<StorageId> AddStorage(const ParameterState& state, const TensorSource& source);
  absl::StatusOr<UnitId> AddUnit(const Unit& unit);
  // Makes the storage the parameter's value.
  static void Attach(ParameterState& state, StorageId storage, const TensorSource& source);

  // Gives an offloaded parameter the source's value, and a storage if it has none yet.
  absl::Status Replace(ParameterState& state, const TensorSource& source);
  // Copies the parameter's current value to the host. REQUIRES: the parameter has a storage.
  absl::StatusOr<HostTensor> Read(const ParameterState& state);

  // Returns a token for the current pass, which ends when the last such token is dropped.
  std::shared_ptr<void> JoinPass();
  // Returns the unit's open lease, even if that is on another stream, or else opens one on
  // `stream`.
  absl::StatusOr<std::shared_ptr<StreamLease>> LeaseOn(UnitId unit, const Stream& stream);
  // Returns a tensor over the parameter's device memory, which stays leased while the tensor lives.
  // REQUIRES: the parameter has a storage.
  absl::StatusOr<Tensor> Lend(const ParameterState& state, const Stream& stream,
                              LeaseAccess access);

 private:
  struct StorageEntry {
    Bytes size;
    // The units that list this storage: more than one for tied weights.
    std::vector<UnitId> units;
    // A unit that writes only this storage, so that the rest of its module's unit does not become
    // dirty. It is made on the first request to write.
    std::optional<UnitId> writer;
    // The blob that this storage's tensors share, while any of them lives.
    std::weak_ptr<LeasedBlob> loan;
  };

  struct UnitEntry {
    Bytes size;
    std::weak_ptr<StreamLease> lease;
  };

  absl::StatusOr<std::shared_ptr<LeasedBlob>> LoanOf(const ParameterState& state,
                                                     const Stream& stream);

  const std::shared_ptr<SyncManager> sync_;
  const TensorContext tensors_;
  Offloader offloader_;
  // These are maps because the ids have gaps if the caller also adds to the offloader.
  std::map<StorageId, StorageEntry> storages_;
  std::map<UnitId, UnitEntry> units_;
  std::weak_ptr<void> pass_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_BINDING_H_
