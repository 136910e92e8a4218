// A captured graph, or several that share their memory, and the points that stand for their work.
//
// Each stream in the capture gets one point, on a host timeline of its own. Those points complete
// only after the graph is released, so the pool never reuses memory that has one in its fence, and
// needs no other knowledge of graphs. Thread-safe.

#ifndef TIDEGATE_SYNC_INTERNAL_GRAPH_H_
#define TIDEGATE_SYNC_INTERNAL_GRAPH_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/sync/fence.h"
#include "tidegate/sync/stream.h"

namespace tidegate::internal {

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  Graph(SyncManager& sync, Service& service) : sync_(sync), service_(service) {}

  // Each capture that begins is ended once, and then released once.
  absl::Status BeginCapture();
  absl::Status Announce(const Stream& stream);
  // Adds a point that belongs to no stream, for UntrackedWork.
  absl::StatusOr<Point> AddPoint();
  void EndCapture();
  void Release();

  absl::Status Use(const Stream& stream);

  // Makes `stream` follow one of the graph's points.
  absl::Status Wait(const Stream& stream, Point point);
  // Returns the work that the graph's points stand for at present, or an error during the capture.
  absl::StatusOr<Fence> Launches();
  // Completes the points if the graph is released and its launches have finished, or fails them.
  absl::Status Refresh();

 private:
  enum class Phase : uint8_t { kCapturing, kEnded, kReleased, kFinished };

  struct Member {
    Stream stream;
    Point point;
    // Whether the stream is in the capture that is under way.
    bool capturing = false;
  };

  // Makes the graph's launches wait for `work`.
  void Require(const Fence& work);
  void Finish(const absl::Status& status);

  SyncManager& sync_;
  Service& service_;

  // Taken before any stream's lock.
  Mutex mu_;
  Phase phase_ ABSL_GUARDED_BY(mu_) = Phase::kEnded;
  // How many captures have not been released.
  int captures_ ABSL_GUARDED_BY(mu_) = 0;
  std::vector<Member> members_ ABSL_GUARDED_BY(mu_);
  // The work that launches must wait for. Once the graph is released, it includes the launches
  // themselves.
  Fence work_ ABSL_GUARDED_BY(mu_);
  std::vector<Stream> launchers_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_SYNC_INTERNAL_GRAPH_H_
