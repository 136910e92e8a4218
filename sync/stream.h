// Handles for the streams and host timelines of a SyncManager.
//
// Both are small values that own nothing and may be copied to any thread. They carry a generation,
// so one that was retired is never taken for its slot's next user.

#ifndef TIDEGATE_SYNC_STREAM_H_
#define TIDEGATE_SYNC_STREAM_H_

#include <atomic>
#include <cstdint>

#include "tidegate/device/handles.h"
#include "tidegate/sync/point.h"

namespace tidegate {

class SyncManager;

namespace internal {

class Allocator;
class Service;

// The part of a timeline that SyncManager::Mark() reads inline.
struct MarkState {
  std::atomic<Point> open;
  // The generation whose marks need only `open`, or 0.
  std::atomic<uint64_t> lazy_generation = 0;
};

// One use of one slot.
struct Tenancy {
  const Service* service = nullptr;
  MarkState* state = nullptr;
  uint64_t generation = 0;

  // The open epoch, or the null point if marking needs more than that. REQUIRES: it is set.
  Point MarkIfFree() const {
    // In this order: whoever sees the epoch after a stream's last also sees that it retired.
    const Point open = state->open.load(std::memory_order_acquire);
    return state->lazy_generation.load(std::memory_order_relaxed) == generation ? open : Point();
  }

  friend bool operator==(const Tenancy&, const Tenancy&) = default;
};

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

  friend bool operator==(const Stream& a, const Stream& b) { return a.tenancy_ == b.tenancy_; }

 private:
  friend class SyncManager;
  friend class internal::Allocator;
  friend class internal::Service;

  internal::Tenancy tenancy_;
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

  internal::Tenancy tenancy_;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_STREAM_H_
