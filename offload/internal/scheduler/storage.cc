#include "tidegate/offload/internal/scheduler/storage.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"

namespace tidegate::internal {

std::string_view NameOf(StorageState state) {
  switch (state) {
    case StorageState::kEmpty:
      return "empty";
    case StorageState::kAtHome:
      return "at home";
    case StorageState::kLoading:
      return "loading";
    case StorageState::kClean:
      return "clean";
    case StorageState::kDirty:
      break;
  }
  return "dirty";
}

Fence DeviceCopy::uses() const {
  Fence all = last_write;
  all.Add(reads);
  return all;
}

bool StorageRecord::has_writer() const { return std::ranges::any_of(leases, &LeaseUse::writes); }

absl::Status StorageRecord::CheckReadable() const {
  if (state != StorageState::kEmpty) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("cannot read ", Quote(name), ": it was never written, or was discarded"));
}

absl::Status StorageRecord::CheckWritable() const {
  if (!whole->read_only) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(Quote(name), " is mapped from a file, and can be changed only at that address"));
}

}  // namespace tidegate::internal
