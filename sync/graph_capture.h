// Tells the SyncManager that streams are being captured into a CUDA graph. The manager then records
// no event that would break the capture, and keeps the graph's memory alive for as long as the
// graph can be launched.
//
//   TG_ASSIGN_OR_RETURN(GraphCapture capture, GraphCapture::Begin(sync, {&stream, 1}));
//   cudaStreamBeginCapture(...);  ...allocate, open views, launch...  cudaStreamEndCapture(...);
//   TG_RETURN_IF_ERROR(capture.End());
//   TG_RETURN_IF_ERROR(capture.Use(stream));
//   cudaGraphLaunch(graph, stream);  // As often as wanted, while `capture` lives.
//
// Until End(), marking one of the streams gives a point that stands for the graph, and no event is
// recorded. The streams can wait for each other; after cudaStreamBeginCapture(), that is how a
// second stream joins the capture. A host wait for captured work is kFailedPrecondition. So is a
// wait between these streams and unfinished work outside the capture: make that wait before
// Begin().
//
// The graph keeps alive the memory that is allocated or freed during the capture, the buffers whose
// views open or close then, and what is given to Pool::Use() then. It cannot know of any other
// memory. A block that a stream both allocates and frees during the capture is reused by that
// stream's later allocations, so a graph holds only the peak of its temporaries. Allocate the
// graph's inputs, which you write before each launch, outside the capture.
//
// After End(), waiting for one of the graph's points waits for its launches so far. The point is
// complete only once this object is gone and those launches have finished. A launch does not wait
// for other uses of the graph's memory by itself: open a view around the launch where it should.
//
// One thread at a time may use it. With a per-thread stream, only that thread may use its memory.

#ifndef TIDEGATE_SYNC_GRAPH_CAPTURE_H_
#define TIDEGATE_SYNC_GRAPH_CAPTURE_H_

#include <memory>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

namespace internal {
class Graph;
}

class GraphCapture {
 public:
  // Call it before the capture begins, with every stream that will join it.
  static absl::StatusOr<GraphCapture> Begin(std::shared_ptr<SyncManager> sync,
                                            std::span<const Stream> streams);

  // Begins another capture that reuses this graph's temporaries, and what has been freed of its
  // results. The graphs have their points in common, and hold the memory until all are gone. The
  // caller must order their launches, and a launch of one may overwrite the results of a later one.
  // Until the new capture ends, the others cannot be waited for or given a stream with Use().
  absl::StatusOr<GraphCapture> BeginSharing(std::span<const Stream> streams) const;

  GraphCapture() = default;
  GraphCapture(GraphCapture&&) noexcept = default;
  GraphCapture& operator=(GraphCapture other) noexcept {
    std::swap(sync_, other.sync_);
    std::swap(graph_, other.graph_);
    std::swap(capturing_, other.capturing_);
    return *this;
  }
  // Releases the graph's memory after the launches so far. It does not wait.
  ~GraphCapture();

  // Call it after the capture has ended, whether or not that succeeded.
  absl::Status End();

  // Call it before the first launch on `stream`. It makes the stream wait for the work from before
  // the capture, and makes the graph's points cover launches on that stream. An eager stream must
  // outlive this object or be retired.
  absl::Status Use(const Stream& stream);

 private:
  friend class UntrackedWork;

  static absl::StatusOr<GraphCapture> Join(std::shared_ptr<SyncManager> sync,
                                           std::shared_ptr<internal::Graph> graph,
                                           std::span<const Stream> streams);

  // Returns an error if this object is empty, or was inherited through a fork.
  absl::Status Check() const;

  std::shared_ptr<SyncManager> sync_;
  std::shared_ptr<internal::Graph> graph_;
  bool capturing_ = false;
};

// A point for work that the service is not told of, such as the launches of a framework's graphs.
// It is kInGraph while this object lives, so memory with it in its fence is neither reused by
// others nor waited for. Destroying the object says that the work is complete.
class UntrackedWork {
 public:
  static absl::StatusOr<UntrackedWork> Begin(std::shared_ptr<SyncManager> sync);

  Point point() const { return point_; }

 private:
  GraphCapture graph_;
  Point point_;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_GRAPH_CAPTURE_H_
