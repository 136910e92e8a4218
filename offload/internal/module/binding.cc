#include "tidegate/offload/internal/module/binding.h"

#include <algorithm>
#include <utility>

#include "tidegate/offload/internal/module/sources.h"

namespace tidegate::internal {
namespace {

// Ends the offloader's current pass when it is destroyed.
class Pass {
 public:
  explicit Pass(Offloader offloader) : offloader_(std::move(offloader)) {}
  Pass(const Pass&) = delete;
  Pass& operator=(const Pass&) = delete;
  // EndPass() fails only after a fork or during exit.
  ~Pass() { offloader_.EndPass().IgnoreError(); }

 private:
  Offloader offloader_;
};

// Adds a storage whose home is the source's file range or host memory. A value that needs a cast is
// converted now, and written to a home that the offloader provides.
absl::StatusOr<StorageId> AddHome(Offloader& offloader, const ParameterState& state,
                                  const TensorSource& source) {
  const bool as_it_is = source.dtype() == state.dtype;
  if (as_it_is && source.range() != nullptr)
    return offloader.AddStorage(state.name, *source.range());
  TG_ASSIGN_OR_RETURN(const HostTensor value, ReadFor(state, source));
  if (as_it_is) {
    return offloader.AddStorage(state.name,
                                HostRange{.data = value.bytes().data(),
                                          .size = value.size(),
                                          .owner = std::make_shared<HostTensor>(value)});
  }
  TG_ASSIGN_OR_RETURN(const StorageId id, offloader.AddStorage(state.name, value.size()));
  TG_RETURN_IF_ERROR(offloader.Write(id, value.bytes()));
  return id;
}

}  // namespace

Binding::Binding(std::shared_ptr<SyncManager> sync, TensorContext tensors, Offloader offloader)
    : sync_(std::move(sync)), tensors_(std::move(tensors)), offloader_(std::move(offloader)) {}

std::vector<Bytes> Binding::sizes() const {
  std::vector<Bytes> sizes;
  sizes.reserve(storages_.size());
  for (const auto& [id, storage] : storages_) sizes.push_back(storage.size);
  return sizes;
}

absl::StatusOr<StorageId> Binding::AddStorage(const ParameterState& state,
                                              const TensorSource& source) {
  TG_ASSIGN_OR_RETURN(const Bytes size, ContiguousSize(state.dtype, state.shape));
  TG_ASSIGN_OR_RETURN(const StorageId id, AddHome(offloader_, state, source));
  storages_[id].size = size;
  return id;
}

absl::StatusOr<UnitId> Binding::AddUnit(const Unit& unit) {
  TG_ASSIGN_OR_RETURN(const UnitId id, offloader_.AddUnit(unit));
  for (const auto* members : {&unit.reads, &unit.writes}) {
    for (const StorageId member : *members) {
      storages_[member].units.push_back(id);
      units_[id].size += storages_[member].size;
    }
  }
  return id;
}

void Binding::Attach(ParameterState& state, StorageId storage, const TensorSource& source) {
  state.storage = storage;
  state.tensor = Tensor();
  state.source = source.dtype() == state.dtype && source.range() != nullptr ? std::optional(source)
                                                                            : std::nullopt;
}

absl::Status Binding::Replace(ParameterState& state, const TensorSource& source) {
  if (state.storage) {
    TG_ASSIGN_OR_RETURN(const HostTensor value, ReadFor(state, source));
    TG_RETURN_IF_ERROR(offloader_.Write(*state.storage, value.bytes()));
    state.source.reset();
    return absl::OkStatus();
  }
  // The parameter had no value when its module's unit was made, so it gets a unit of its own.
  TG_ASSIGN_OR_RETURN(const StorageId id, AddStorage(state, source));
  TG_RETURN_IF_ERROR(AddUnit({.name = state.name, .reads = {id}}).status());
  Attach(state, id, source);
  return absl::OkStatus();
}

absl::StatusOr<HostTensor> Binding::Read(const ParameterState& state) {
  std::vector<std::byte> bytes(storages_[*state.storage].size.count());
  TG_RETURN_IF_ERROR(offloader_.Read(*state.storage, bytes));
  return HostTensor::Adopt(state.dtype, state.shape, std::move(bytes));
}

std::shared_ptr<void> Binding::JoinPass() {
  std::shared_ptr<void> pass = pass_.lock();
  if (pass == nullptr) pass_ = pass = std::make_shared<Pass>(offloader_);
  return pass;
}

absl::StatusOr<std::shared_ptr<StreamLease>> Binding::LeaseOn(UnitId unit, const Stream& stream) {
  std::weak_ptr<StreamLease>& open = units_[unit].lease;
  std::shared_ptr<StreamLease> held = open.lock();
  if (held != nullptr && (held->stream == stream || sync_->Check(held->stream).ok())) return held;
  TG_ASSIGN_OR_RETURN(Lease lease, offloader_.Acquire(unit, stream));
  open = held = std::make_shared<StreamLease>(std::move(lease), stream);
  return held;
}

// A storage has at most one blob at a time, so that the blob sees every use and can order them.
absl::StatusOr<std::shared_ptr<LeasedBlob>> Binding::LoanOf(const ParameterState& state,
                                                            const Stream& stream) {
  StorageEntry& storage = storages_[*state.storage];
  std::shared_ptr<LeasedBlob> loan = storage.loan.lock();
  if (loan != nullptr) return loan;
  // A tied storage is in several units. Prefer one that is already leased, and then the smallest.
  const UnitId cheapest = std::ranges::min(storage.units, {}, [this](UnitId unit) {
    return std::pair(units_[unit].lease.expired(), units_[unit].size);
  });
  TG_ASSIGN_OR_RETURN(std::shared_ptr<StreamLease> lease, LeaseOn(cheapest, stream));
  TG_ASSIGN_OR_RETURN(loan, LeasedBlob::Open(sync_, std::move(lease), *state.storage, state.name));
  storage.loan = loan;
  return loan;
}

absl::StatusOr<Tensor> Binding::Lend(const ParameterState& state, const Stream& stream,
                                     LeaseAccess access) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<LeasedBlob> loan, LoanOf(state, stream));
  if (access == LeaseAccess::kWrite && !loan->writable()) {
    std::optional<UnitId>& writer = storages_[*state.storage].writer;
    if (!writer) {
      TG_ASSIGN_OR_RETURN(writer,
                          offloader_.AddUnit({.name = state.name, .writes = {*state.storage}}));
    }
    TG_ASSIGN_OR_RETURN(Lease lease, offloader_.Acquire(*writer, loan->stream()));
    TG_RETURN_IF_ERROR(
        loan->AllowWrites(std::make_shared<StreamLease>(std::move(lease), loan->stream())));
  }
  TG_ASSIGN_OR_RETURN(Blob blob, loan->blob().Borrow(stream));
  return tensors_.Over(std::move(blob), state.dtype, state.shape);
}

}  // namespace tidegate::internal
