#include "tidegate/training/internal/state_io.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/memory/cast.h"

namespace tidegate::internal {
namespace {

constexpr size_t kPiece = size_t{1} << 20;

// `visit` gets each piece's first element and its length.
template <typename Visit>
absl::Status InPieces(size_t count, Visit visit) {
  for (size_t first = 0; first < count; first += kPiece)
    TG_RETURN_IF_ERROR(visit(first, std::min(kPiece, count - first)));
  return absl::OkStatus();
}

absl::Status CheckKind(const StoredParameter& parameter, StateKind kind) {
  if (parameter.from_file) {
    return absl::FailedPreconditionError(absl::StrCat(
        Quote(parameter.name), " is read from its source, in a format of the model's own"));
  }
  if (kind == StateKind::kValue || parameter.trainable()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(Quote(parameter.name), " is not trainable, so it has no moments"));
}

template <typename Parameter>
auto& IsSet(Parameter& parameter, StateKind kind) {
  if (kind == StateKind::kValue) return parameter.has_value;
  return kind == StateKind::kFirstMoment ? parameter.has_first_moment : parameter.has_second_moment;
}

// Returns the host's fp32 array of that kind. It is empty for an fp32 value, which has no separate
// master copy.
template <typename Home>
auto& FloatsAtHome(Home& home, StateKind kind) {
  if (kind == StateKind::kValue) return home.master;
  return kind == StateKind::kFirstMoment ? home.first_moment : home.second_moment;
}

}  // namespace

std::vector<StateIo::ElementRange> StateIo::RangesOf(const StoredParameter& parameter,
                                                     StateKind kind) {
  if (kind == StateKind::kValue && !parameter.bf16) return {{parameter.count, parameter.value}};
  if (!parameter.trainable()) return {{.count = parameter.count, .bf16 = parameter.value}};
  std::vector<ElementRange> ranges;
  for (const StateSlice& slice : parameter.slices) {
    if (kind == StateKind::kValue) {
      ranges.push_back({slice.count, slice.master, parameter.value, slice.first});
    } else {
      ranges.push_back({slice.count, kind == StateKind::kFirstMoment ? slice.first_moment
                                                                     : slice.second_moment});
    }
  }
  return ranges;
}

absl::StatusOr<Lease> StateIo::Acquire(const StoredParameter& parameter, const ElementRange& range,
                                       LeaseAccess access) {
  std::vector<StorageId> storages;
  if (range.fp32) storages.push_back(*range.fp32);
  if (range.bf16 && (access == LeaseAccess::kWrite || !range.fp32)) storages.push_back(*range.bf16);
  if (!units_.contains(storages)) {
    TG_ASSIGN_OR_RETURN(
        const UnitId unit,
        offloader_.AddUnit({.name = parameter.name, .reads = storages, .computes = false}));
    units_[storages] = unit;
  }
  return offloader_.Acquire(units_[storages], stream_, access);
}

absl::Status StateIo::CopyNow(void* to, const void* from, size_t bytes) {
  TG_RETURN_IF_ERROR(sync_->backend().Copy(stream_.handle(), to, from, Bytes(bytes)));
  return sync_->HostWait(stream_);
}

absl::Status StateIo::Import(StoredParameter& parameter, StateKind kind, Source source) {
  TG_RETURN_IF_ERROR(CheckKind(parameter, kind));
  IsSet(parameter, kind) = false;
  if (parameter.home) {
    TG_RETURN_IF_ERROR(ImportAtHome(parameter, kind, source));
  } else {
    for (const ElementRange& range : RangesOf(parameter, kind))
      TG_RETURN_IF_ERROR(ImportRange(parameter, range, source));
  }
  IsSet(parameter, kind) = true;
  return absl::OkStatus();
}

absl::Status StateIo::ImportRange(const StoredParameter& parameter, const ElementRange& range,
                                  Source source) {
  TG_ASSIGN_OR_RETURN(const Lease lease, Acquire(parameter, range, LeaseAccess::kWrite));
  return InPieces(range.count, [&](size_t first, size_t count) -> absl::Status {
    floats_.resize(count);
    TG_RETURN_IF_ERROR(source(floats_));
    if (range.fp32) {
      TG_RETURN_IF_ERROR(CopyNow(lease.mutable_bytes(*range.fp32).data() + (4 * first),
                                 floats_.data(), 4 * count));
    }
    if (!range.bf16) return absl::OkStatus();
    halves_.resize(count);
    TG_RETURN_IF_ERROR(Cast(Dtype::kBf16, std::as_writable_bytes(std::span(halves_)), Dtype::kF32,
                            std::as_bytes(std::span(floats_))));
    return CopyNow(lease.mutable_bytes(*range.bf16).data() + (2 * (range.bf16_first + first)),
                   halves_.data(), 2 * count);
  });
}

absl::Status StateIo::ImportAtHome(StoredParameter& parameter, StateKind kind, Source source) {
  std::span<float> floats = FloatsAtHome(*parameter.home, kind);
  const auto fill = [&](size_t first, size_t count) {
    return source(floats.subspan(first, count));
  };
  if (kind != StateKind::kValue) return InPieces(parameter.count, fill);

  TG_RETURN_IF_ERROR(offloader_.Flush(parameter.value));
  TG_ASSIGN_OR_RETURN(WriteView value, parameter.home->value.WriteOnHost());
  if (!parameter.bf16) floats = {reinterpret_cast<float*>(value.data()), parameter.count};
  TG_RETURN_IF_ERROR(InPieces(parameter.count, fill));
  if (parameter.bf16)
    TG_RETURN_IF_ERROR(Cast(Dtype::kBf16, value.bytes(), Dtype::kF32, std::as_bytes(floats)));
  value.Close();
  return offloader_.Reload(parameter.value);
}

absl::Status StateIo::Export(const StoredParameter& parameter, StateKind kind, Sink sink) {
  TG_RETURN_IF_ERROR(CheckKind(parameter, kind));
  if (!IsSet(parameter, kind)) {
    if (kind == StateKind::kValue) return NoValue(parameter);
    floats_.assign(std::min(kPiece, parameter.count), 0);
    return InPieces(parameter.count,
                    [&](size_t, size_t count) { return sink({floats_.data(), count}); });
  }
  if (parameter.home) {
    std::span<const float> floats = FloatsAtHome(*parameter.home, kind);
    if (floats.empty())
      floats = {reinterpret_cast<const float*>(parameter.home->value.address()), parameter.count};
    return InPieces(parameter.count,
                    [&](size_t first, size_t count) { return sink(floats.subspan(first, count)); });
  }
  for (const ElementRange& range : RangesOf(parameter, kind)) {
    TG_ASSIGN_OR_RETURN(const Lease lease, Acquire(parameter, range, LeaseAccess::kRead));
    TG_RETURN_IF_ERROR(InPieces(range.count, [&](size_t first, size_t count) -> absl::Status {
      floats_.resize(count);
      if (range.fp32) {
        TG_RETURN_IF_ERROR(
            CopyNow(floats_.data(), lease.bytes(*range.fp32).data() + (4 * first), 4 * count));
      } else {
        halves_.resize(count);
        TG_RETURN_IF_ERROR(
            CopyNow(halves_.data(), lease.bytes(parameter.value).data() + (2 * first), 2 * count));
        TG_RETURN_IF_ERROR(Cast(Dtype::kF32, std::as_writable_bytes(std::span(floats_)),
                                Dtype::kBf16, std::as_bytes(std::span(halves_))));
      }
      return sink(floats_);
    }));
  }
  return absl::OkStatus();
}

}  // namespace tidegate::internal
