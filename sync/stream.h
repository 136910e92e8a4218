// Handles for the streams and host timelines of a SyncManager.
//
// Both are small values that own nothing and may be copied to any thread. They carry a generation,
// so one that was retired is never taken for its slot's next user.

#ifndef TIDEGATE_SYNC_STREAM_H_
#define TIDEGATE_SYNC_STREAM_H_

#include "tidegate/device/handles.h"
#include "tidegate/sync/internal/slot_ref.h"
#include "tidegate/sync/point.h"

namespace tidegate {

class SyncManager;

namespace internal {
class Allocator;
class Service;
}  // namespace internal

class Stream {
 public:
  // Names no stream. Every call refuses it.
  Stream() = default;

  // What to launch work on: on CUDA, the cudaStream_t.
  void* native() const { return handle_.native; }
  int device() const { return handle_.device; }
  StreamHandle handle() const { return handle_; }
  StreamId id() const { return id_; }

  friend bool operator==(const Stream& a, const Stream& b) { return a.slot_ref_ == b.slot_ref_; }

 private:
  friend class SyncManager;
  friend class internal::Allocator;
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
