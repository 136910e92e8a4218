// Writes storages home, and waits for that.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_WRITE_BACK_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_WRITE_BACK_H_

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/scheduler/transfer_engine.h"

namespace tidegate::internal {

// References that keep the records readable while the mutex is released, even if they are removed.
using StorageRefs = std::vector<std::shared_ptr<StorageRecord>>;
StorageRefs RefsTo(std::span<StorageRecord* const> storages);

// Writes home those that are dirty, and waits up to `timeout` until no transfer uses their homes.
// The mutex is released meanwhile. It goes on after an error, and returns the first.
absl::Status WriteBack(Mutex& mutex, TransferEngine& transfers, const StorageRefs& storages,
                       absl::Duration timeout = absl::InfiniteDuration())
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_WRITE_BACK_H_
