// Pins the extents of mapped homes that are in memory, each for as long as someone holds its pin.
// Thread-safe.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_PIN_TABLE_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_PIN_TABLE_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/offload/internal/host/backing_file.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

class PinTable : public std::enable_shared_from_this<PinTable> {
 public:
  // REQUIRES: a shared_ptr owns it.
  explicit PinTable(std::shared_ptr<SyncManager> sync) : sync_(std::move(sync)) {}

  // The pin keeps the extent and the table alive. Null, with one warning for the whole table, if
  // the system refuses.
  std::shared_ptr<const void> Pin(std::shared_ptr<const Extent> extent);

 private:
  struct Holder;

  const std::shared_ptr<SyncManager> sync_;
  std::atomic<bool> warned_ = false;
  Mutex mu_;
  // A driver refuses to pin the same pages twice, so pins are counted.
  absl::flat_hash_map<const Extent*, size_t> counts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_PIN_TABLE_H_
