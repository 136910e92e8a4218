// Gives storages homes that can be written.
//
// Making a home can wait for a disk, so each of these releases the mutex meanwhile. The caller must
// not rely on anything that it read under the mutex before the call.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOME_PROVISION_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOME_PROVISION_H_

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/scheduler/residency.h"

namespace tidegate::internal {

// Gives the storage's whole such a home, with the same contents, unless it has one.
// REQUIRES: the storage's model outlives the call.
absl::Status ProvideHome(Mutex& mutex, StorageRecord& storage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

// Makes a home for a storage that is about to be overwritten, and leaves it to the caller to set.
absl::StatusOr<Home> MakeHome(Mutex& mutex, StorageRecord& whole)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

// Serves and empties `shared.homeless`, and starts those storages' write-backs. Returns the first
// error.
absl::Status HouseTheHomeless(Mutex& mutex, SharedResidency& shared)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

// If files are cached and host memory has room, moves the home of a whole storage there from its
// file. This is for one that is used only in pieces, and so never has a device copy to be cached
// from. After an error the file stays its home. REQUIRES: it is the calling offloader's own.
void CacheFromFile(Mutex& mutex, StorageRecord& storage) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_HOME_PROVISION_H_
