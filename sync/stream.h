// Handles for the streams and host timelines of a SyncManager.
//
// Both are small values that own nothing and may be copied to any thread. Each names a slot of the
// manager's table and carries a generation, so a retired handle is never mistaken for the next
// stream in that slot.

#ifndef TIDEGATE_SYNC_STREAM_H_
#define TIDEGATE_SYNC_STREAM_H_

#include "tidegate/device/handles.h"
#include "tidegate/sync/internal/slot_ref.h"
#include "tidegate/sync/point.h"

namespace tidegate {

class SyncManager;

namespace internal {
class Service;
}  // namespace internal

class Stream {
 public:
  // Names no stream. Every call refuses it.
  Stream() = default;

  // The handle to launch work on. On CUDA it is the cudaStream_t.
  void* native() const { return handle_.native; }
  int device() const { return handle_.device; }
  StreamHandle handle() const { return handle_; }
  StreamId id() const { return id_; }
  // False for a default-constructed handle. It stays true after the stream is retired.
  bool is_set() const { return slot_ref_.state != nullptr; }

  // Returns what SyncManager::Mark() would, if that takes no lock and no driver call, which makes
  // it safe under a spin lock. Otherwise returns the null point: for a stream that is unset, eager,
  // capturing, failed or retired. REQUIRES: the stream's manager still exists.
  Point TryMark() const { return is_set() ? slot_ref_.TryMark() : Point(); }

  friend bool operator==(const Stream& a, const Stream& b) { return a.slot_ref_ == b.slot_ref_; }

 private:
  friend class SyncManager;
  friend class internal::Service;

  internal::SlotRef slot_ref_;
  StreamHandle handle_;
  StreamId id_{};
};

// Work that the host does in the background, such as file reads. It has points like a stream's,
// which the program completes itself.
class HostTimeline {
 public:
  HostTimeline() = default;

 private:
  friend class SyncManager;
  friend class internal::Service;

  internal::SlotRef slot_ref_;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_STREAM_H_
