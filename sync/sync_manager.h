// The ordering service: it knows which points are complete and which are ordered before which.
//
// Marking a stream is free. A real event is recorded only when someone needs the answer, and one
// event serves every mark before it. A wait that earlier waits already imply is skipped. The
// service knows callbacks, not memory, so it can be used without the pool.
//
// Every method is thread-safe, but work that runs on a stream must not call any.
//
// Callbacks run exactly once, outside every lock, on the polling thread or inside Poll() or
// Shutdown(). They may call back in; a call that would block them returns kFailedPrecondition.
//
// When a stream's progress can no longer be known, it fails, with every stream that waits for it.
// Calls that involve their unfinished work then return kAborted, and its releases never run.
//
// In the child of a fork, and once the process is exiting, every call that can fail does so at
// once, no callback runs, and the destructor leaks instead of waiting. Statics that were
// constructed after the first service are destroyed before that point, so callbacks must not use
// them.

#ifndef TIDEGATE_SYNC_SYNC_MANAGER_H_
#define TIDEGATE_SYNC_SYNC_MANAGER_H_

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/device/backend.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/options.h"
#include "tidegate/sync/point.h"
#include "tidegate/sync/stream.h"

namespace tidegate {

class SyncManager {
 public:
  // Frees a resource once work no longer uses it. Up to 16 bytes of captures need no heap memory.
  using Release = absl::AnyInvocable<void() &&>;
  // Is called with OK, or with the failure that keeps its work from completing.
  using Callback = absl::AnyInvocable<void(const absl::Status&) &&>;

  // Pools and blobs share ownership, so none of them can outlive the service. If the polling thread
  // cannot be started, CheckRunning() and every call that adds a stream return that error.
  static std::shared_ptr<SyncManager> Create(std::shared_ptr<Backend> backend,
                                             SyncOptions options = {});

  SyncManager(const SyncManager&) = delete;
  SyncManager& operator=(const SyncManager&) = delete;
  // Calls Close().
  ~SyncManager();

  Backend& backend() const;
  const SyncOptions& options() const;
  SyncStats stats() const;
  // Returns OK if streams can be added, and otherwise the reason why not, such as a shutdown.
  absl::Status CheckRunning() const;

  // --- Streams. Up to 65,534 streams and host timelines can be live at once.

  absl::StatusOr<Stream> NewStream(std::string_view name, int device = 0);

  // A stream that is already known gives the same handle again. CUDA's default stream
  // (the null or legacy handle) is always lazy, and a per-thread stream is always eager. An eager
  // stream may be destroyed without Retire(); its slot is freed when its handle next turns up.
  absl::StatusOr<Stream> ImportStream(StreamHandle handle, Import mode,
                                      std::string_view name = "imported");

  // Stops using the stream, and destroys it if NewStream() made it. It does not wait: work that is
  // queued still runs, and its points still complete. An imported stream must still exist.
  absl::Status Retire(const Stream& stream);

  // Returns OK if work can be submitted to the stream, and otherwise the reason why not.
  absl::Status Check(const Stream& stream) const;
  // Whether the stream is between GraphCapture::Begin() and End().
  bool IsCapturing(const Stream& stream) const;

  // --- Points

  // Names all work submitted to the stream before this call. On an own or lazy stream it takes no
  // lock and makes no driver call. The event that later stands for it may cover later work too.
  // A retired stream gives its last point.
  Point Mark(const Stream& stream) {
    if (stream.slot_ref_.service == serial_) [[likely]] {
      if (const Point open = stream.slot_ref_.TryMark(); open != Point()) [[likely]]
        return open;
    }
    return MarkSlowly(stream);
  }

  // Marks and records at once, so that the point covers no later work. Use it for dependencies.
  absl::StatusOr<Point> Record(const Stream& stream);

  // Makes the stream's future work run after `point`. It takes no lock and makes no driver call if
  // that is already so. A device cannot wait for a host timeline, so for such a point the calling
  // thread blocks instead.
  absl::Status Wait(const Stream& stream, Point point) {
    if (stream.slot_ref_.service == serial_ && stream.slot_ref_.SkipWait(point))
      return absl::OkStatus();
    return WaitSlowly(stream, point);
  }
  absl::Status Wait(const Stream& stream, const Fence& fence);

  // These answer from what is already known: they neither ask the driver nor take a lock.
  PointState StateOf(Point point) const;
  bool IsComplete(Point point) const;
  bool IsComplete(const Fence& fence) const;
  bool IsOrdered(Point point, const Stream& stream) const;
  bool IsOrdered(const Fence& fence, const Stream& stream) const;

  // Asks the driver whether the fence is complete, without blocking.
  absl::StatusOr<bool> Query(const Fence& fence);

  // Blocks until the fence is complete. kDeadlineExceeded says which stream is stuck.
  absl::Status HostWait(const Fence& fence, absl::Duration timeout = absl::InfiniteDuration());
  // The same for all work submitted to the stream so far.
  absl::Status HostWait(const Stream& stream, absl::Duration timeout = absl::InfiniteDuration());

  // --- Callbacks. They run even if the program never calls again, unless polling is manual. A
  // release that is refused or whose stream fails is leaked with its captures, not destroyed.

  absl::Status OnComplete(const Fence& fence, Callback callback);

  // Runs `release` once the work has finished. Use it for host memory, and for anything that is
  // handed back to code outside the library.
  absl::Status ReleaseWhenComplete(Point point, Release release);
  absl::Status ReleaseWhenComplete(const Fence& fence, Release release);

  // Runs `release` once the future work of `stream` is sure to run after the fence, whose work may
  // still be running. Use it for device memory that will be reused only on `stream`.
  absl::Status ReleaseWhenOrdered(const Fence& fence, const Stream& stream, Release release);

  // Does one round of the polling thread's work on the calling thread: notices completed work and
  // runs its callbacks.
  void Poll();

  // --- Host timelines

  absl::StatusOr<HostTimeline> NewHostTimeline(std::string_view name);
  // Starts a piece of host work. Its point is complete once Complete() has been called for it and
  // for all that were issued before it, in any order.
  absl::StatusOr<Point> Issue(const HostTimeline& timeline);
  absl::Status Complete(Point point);
  // Fails the timeline as a stream would fail. Use it when the end of some host work can no longer
  // be known.
  absl::Status Fail(const HostTimeline& timeline, const absl::Status& cause);
  // Stops using the timeline. Points that were issued must still be completed.
  absl::Status Retire(const HostTimeline& timeline);

  // Retires all but eager streams, waits for their work and runs their callbacks, then stops the
  // thread. After the timeout it says what is still in flight; that is leaked rather than released
  // early.
  absl::Status Shutdown(absl::Duration timeout);
  // Shutdown() for destructors: it takes the options' timeout, and warns instead of failing. Inside
  // a callback, or after Shutdown(), it does nothing.
  void Close();

 private:
  friend class GraphCapture;
  friend class UntrackedWork;

  explicit SyncManager(std::unique_ptr<internal::Service> service);

  Point MarkSlowly(const Stream& stream);
  absl::Status WaitSlowly(const Stream& stream, Point point);

  const uint64_t serial_;
  std::unique_ptr<internal::Service> service_;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_SYNC_MANAGER_H_
