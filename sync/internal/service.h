// The state behind a SyncManager, and the lives of its streams. Thread-safe.

#ifndef TIDEGATE_SYNC_INTERNAL_SERVICE_H_
#define TIDEGATE_SYNC_INTERNAL_SERVICE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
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

  // Whatever takes a lock asks this first.
  const ProcessStamp& process() const { return process_; }

  uint64_t serial() const { return serial_; }
  Backend& backend() const { return *backend_; }
  const SyncOptions& options() const { return options_; }
  TimelineTable& table() { return table_; }
  Poller& poller() { return poller_; }

  static const SlotRef& TenancyOf(const Stream& stream) { return stream.slot_ref_; }
  // Null if the handle is unset or another service's.
  Timeline* Find(const SlotRef& tenancy) const {
    return tenancy.service == serial_ ? static_cast<Timeline*>(tenancy.state) : nullptr;
  }
  // The timeline if work can be submitted to it, or why not.
  absl::StatusOr<Timeline*> Resolve(const SlotRef& tenancy) const;

  absl::StatusOr<Stream> NewStream(std::string_view name, int device);
  absl::StatusOr<Stream> ImportStream(StreamHandle handle, Import mode, std::string_view name);
  absl::StatusOr<HostTimeline> NewHostTimeline(std::string_view name);
  // A point that only `graph` completes.
  absl::StatusOr<Point> NewGraphPoint(std::string name, std::shared_ptr<Graph> graph);
  absl::Status Retire(const SlotRef& tenancy);

  absl::Status Shutdown(absl::Duration timeout);
  bool shut_down() const { return shut_down_.load(std::memory_order_relaxed); }

 private:
  void OnExpiry() override;
  void OnExit() override { poller_.StopThread(absl::Seconds(5)); }

  // These REQUIRE mu_.
  absl::StatusOr<SlotRef> Admit(Tenant tenant);
  absl::StatusOr<Stream> AdmitStream(Tenant tenant);
  void Forget(Timeline& timeline, const Tenant& tenant);

  // The first timeline with unfinished work that has not failed, or null.
  Timeline* FindBusy();

  const ProcessStamp process_;
  const uint64_t serial_;
  const std::shared_ptr<Backend> backend_;
  const SyncOptions options_;
  std::atomic<bool> shut_down_ = false;  // Written under mu_.
  TimelineTable table_;

  std::mutex mu_;
  absl::flat_hash_map<uint64_t, Stream> by_id_;  // Guarded by mu_.
  // All but thread-relative and default streams. An eager one's handle can be reused behind our
  // back. Guarded by mu_.
  absl::flat_hash_map<void*, Stream> by_handle_;
  // By handle and device. Guarded by mu_.
  absl::flat_hash_map<std::pair<void*, int>, Stream> default_streams_;

  // Last, because its thread uses the rest.
  Poller poller_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_SERVICE_H_
