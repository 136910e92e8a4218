// All that the scheduler knows of one offloader, and the only state that its operations change.
//
// None of its parts waits or takes a lock. It is guarded by the arbiter's mutex.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_MODEL_H_
#define TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_MODEL_H_

#include "tidegate/offload/internal/scheduler/activity.h"
#include "tidegate/offload/internal/scheduler/external_usage.h"
#include "tidegate/offload/internal/scheduler/prefetcher.h"
#include "tidegate/offload/internal/scheduler/replanner.h"
#include "tidegate/offload/internal/scheduler/residency.h"
#include "tidegate/offload/internal/scheduler/storage_table.h"
#include "tidegate/offload/internal/scheduler/transfer_engine.h"
#include "tidegate/offload/internal/timing/stall_timer.h"
#include "tidegate/offload/offload_options.h"

namespace tidegate::internal {

struct Model {
  Model(SharedResidency& shared, TransferEngine& transfers, const Pool& pool,
        const OffloadOptions& options)
      : reserved(options.reserved),
        transfers(transfers),
        table(pool.granule()),
        residency(shared, table, transfers, pool, options.cache_files),
        prefetcher(residency),
        timer(transfers.sync()),
        replanner(table, activity, residency, prefetcher, timer, pool.granule()) {}

  // Makes all of its device memory the first to be taken by others, until its next lease.
  void Sleep() {
    prefetcher.Clear();
    residency.Sleep();
  }

  const Bytes reserved;
  TransferEngine& transfers;
  StorageTable table;
  Residency residency;
  Prefetcher prefetcher;
  StallTimer timer;
  Activity activity;
  ExternalUsage external;
  Replanner replanner;
  // The work under the lease that closed last.
  Point last_work;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_SCHEDULER_MODEL_H_
