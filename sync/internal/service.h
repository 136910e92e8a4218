// The state behind a SyncManager. It creates, imports and retires streams, and shuts the manager
// down. Thread-safe.

#ifndef TIDEGATE_SYNC_INTERNAL_SERVICE_H_
#define TIDEGATE_SYNC_INTERNAL_SERVICE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/device/backend.h"
#include "tidegate/sync/internal/poller.h"
#include "tidegate/sync/internal/timeline_table.h"
#include "tidegate/sync/options.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

class Service final : private ProcessWatcher {
 public:
  Service(std::shared_ptr<Backend> backend, SyncOptions options);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service() { Unwatch(*this); }

  // Check this before taking any lock: after a fork, a lock may be held for ever.
  const ProcessStamp& process() const { return process_; }

  uint64_t serial() const { return serial_; }
  Backend& backend() const { return *backend_; }
  const SyncOptions& options() const { return options_; }
  TimelineTable& table() { return table_; }
  Poller& poller() { return poller_; }

  static const SlotRef& SlotRefOf(const Stream& stream) { return stream.slot_ref_; }
  // Returns the handle's timeline, or null if the handle is unset or belongs to another service.
  Timeline* Find(const SlotRef& slot_ref) const {
    return slot_ref.service == serial_ ? static_cast<Timeline*>(slot_ref.state) : nullptr;
  }
  // Returns the handle's timeline if work can be submitted to it, and otherwise the reason why not.
  absl::StatusOr<Timeline*> Resolve(const SlotRef& slot_ref) const;

  absl::StatusOr<Stream> NewStream(std::string_view name, int device);
  absl::StatusOr<Stream> ImportStream(StreamHandle handle, Import mode, std::string_view name);
  absl::StatusOr<HostTimeline> NewHostTimeline(std::string_view name);
  // Returns a new point that only `graph` completes.
  absl::StatusOr<Point> NewGraphPoint(std::string name, std::shared_ptr<Graph> graph);
  absl::Status Retire(const SlotRef& slot_ref);

  // Returns OK if streams can be added, and otherwise the reason why not.
  absl::Status CheckRunning() const;
  absl::Status Shutdown(absl::Duration timeout);
  bool shut_down() const { return shut_down_.load(std::memory_order_relaxed); }

 private:
  void OnExpiry() override;
  void OnExit() override { poller_.StopThread(absl::Seconds(5)); }

  // Admit() gives a slot to a new stream or host timeline, and Forget() takes it back.
  absl::StatusOr<SlotRef> Admit(Tenant tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::StatusOr<Stream> AdmitStream(Tenant tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Forget(Timeline& timeline, const Tenant& tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // Returns the first timeline that has unfinished work and has not failed, or null.
  Timeline* FindBusy();

  const ProcessStamp process_;
  const uint64_t serial_;
  const std::shared_ptr<Backend> backend_;
  const SyncOptions options_;
  // It is set under mu_, so that no stream is admitted afterwards, and read without a lock.
  std::atomic<bool> shut_down_ = false;
  TimelineTable table_;

  Mutex mu_;
  // Every stream, by the driver's unique id.
  absl::flat_hash_map<uint64_t, Stream> by_id_ ABSL_GUARDED_BY(mu_);
  // The streams by native handle, except per-thread and default ones. An entry for an eager stream
  // may be stale, since its owner can destroy it without saying so.
  absl::flat_hash_map<void*, Stream> by_handle_ ABSL_GUARDED_BY(mu_);
  // The default streams, by handle and device.
  absl::flat_hash_map<std::pair<void*, int>, Stream> default_streams_ ABSL_GUARDED_BY(mu_);

  // Declared last, so that its thread stops before the other members are destroyed.
  Poller poller_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_SERVICE_H_
