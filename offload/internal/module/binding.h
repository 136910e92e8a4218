// Joins a module tree to its Offloader: which storages are in which units, and what is leased now.
//
// It holds no lease itself. Calls and tensors do, so a lease lasts exactly as long as its users.
// Thread-compatible.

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
  // By StorageId.
  std::vector<Bytes> sizes() const;

  // The source is the storage's home, unless it has to be cast.
  absl::StatusOr<StorageId> AddStorage(const ParameterState& state, const TensorSource& source);
  absl::StatusOr<UnitId> AddUnit(const Unit& unit);
  // Makes the storage the parameter's value.
  static void Attach(ParameterState& state, StorageId storage, const TensorSource& source);

  absl::Status Replace(ParameterState& state, const TensorSource& source);
  // REQUIRES, as does Lend(): the parameter has a storage.
  absl::StatusOr<HostTensor> Read(const ParameterState& state);

  // The pass ends when the last of these is dropped.
  std::shared_ptr<void> JoinPass();
  // The unit's open lease, on whichever stream, or else a new one.
  absl::StatusOr<std::shared_ptr<StreamLease>> LeaseOn(UnitId unit, const Stream& stream);
  absl::StatusOr<Tensor> Lend(const ParameterState& state, const Stream& stream,
                              LeaseAccess access);

 private:
  struct StorageEntry {
    Bytes size;
    // More than one if it is tied.
    std::vector<UnitId> units;
    // A unit that writes it alone, so that its neighbours need not be written back.
    std::optional<UnitId> writer;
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
  // By number, which has gaps if the caller adds to the offloader too.
  std::map<StorageId, StorageEntry> storages_;
  std::map<UnitId, UnitEntry> units_;
  std::weak_ptr<void> pass_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_BINDING_H_
