// The C interface's points, releases and graphs.

#include <bit>
#include <memory>
#include <utility>
#include <vector>

#include "tidegate/embed/internal/embedded_runtime.h"
#include "tidegate/sync/graph_capture.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct GraphHandle {
  static constexpr const char* kKind = "graph";

  Dependents::Token token;
  EmbeddedRuntime* runtime = nullptr;
  GraphCapture capture;
};

constinit HandleTable<tg_graph, GraphHandle, 'G', 1 << 16> graphs;

Point PointOf(tg_point point) { return std::bit_cast<Point>(point); }

absl::StatusOr<SyncManager::Release> ReleaseOf(tg_callback release, void* user) {
  if (release == nullptr) return IsNull("the callback");
  return SyncManager::Release([=] { release(user); });
}

absl::StatusOr<std::vector<Stream>> StreamsOf(EmbeddedRuntime& runtime, const tg_stream* streams,
                                              size_t count) {
  TG_ASSIGN_OR_RETURN(const auto natives, SpanOf(streams, count, "the array of streams"));
  std::vector<Stream> resolved;
  for (tg_stream native : natives) {
    TG_ASSIGN_OR_RETURN(resolved.emplace_back(), runtime.Resolve(native));
  }
  return resolved;
}

}  // namespace

tg_status tg_mark(tg_runtime* runtime, tg_stream stream, tg_point* point) {
  return Guard(point,
               OnStream(runtime, stream,
                        [](EmbeddedRuntime& r, const Stream& on) -> absl::StatusOr<tg_point> {
                          const Point marked = r.sync().Mark(on);
                          TG_RETURN_IF_ERROR(r.sync().Check(on));
                          return std::bit_cast<tg_point>(marked);
                        }));
}

tg_status tg_record(tg_runtime* runtime, tg_stream stream, tg_point* point) {
  return Guard(point,
               OnStream(runtime, stream,
                        [](EmbeddedRuntime& r, const Stream& on) -> absl::StatusOr<tg_point> {
                          TG_ASSIGN_OR_RETURN(const Point recorded, r.sync().Record(on));
                          return std::bit_cast<tg_point>(recorded);
                        }));
}

tg_status tg_wait(tg_runtime* runtime, tg_stream stream, tg_point point) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) {
    return r.sync().Wait(on, PointOf(point));
  }));
}

tg_status tg_query(tg_runtime* runtime, tg_point point, int32_t* complete) {
  return Guard(complete,
               On(runtime, [=](EmbeddedRuntime& r) { return r.sync().Query(PointOf(point)); }));
}

tg_status tg_host_wait(tg_runtime* runtime, tg_point point, double timeout) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const absl::Duration duration, TimeoutOf(timeout));
    return r.sync().HostWait(PointOf(point), duration);
  }));
}

tg_status tg_synchronize(tg_runtime* runtime, tg_stream stream, double timeout) {
  tg_point point = 0;
  const tg_status marked = tg_mark(runtime, stream, &point);
  return marked == TG_OK ? tg_host_wait(runtime, point, timeout) : marked;
}

tg_status tg_release_when_complete(tg_runtime* runtime, const tg_point* points, size_t count,
                                   tg_callback release, void* user) {
  return Guard(On(runtime, [=](EmbeddedRuntime& r) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const Fence fence, FenceOf(points, count));
    TG_ASSIGN_OR_RETURN(SyncManager::Release function, ReleaseOf(release, user));
    return r.sync().ReleaseWhenComplete(fence, std::move(function));
  }));
}

tg_status tg_release_when_ordered(tg_runtime* runtime, const tg_point* points, size_t count,
                                  tg_stream stream, tg_callback release, void* user) {
  return Guard(OnStream(runtime, stream, [=](EmbeddedRuntime& r, const Stream& on) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const Fence fence, FenceOf(points, count));
    TG_ASSIGN_OR_RETURN(SyncManager::Release function, ReleaseOf(release, user));
    return r.sync().ReleaseWhenOrdered(fence, on, std::move(function));
  }));
}

tg_status tg_graph_begin(tg_runtime* runtime, const tg_stream* streams, size_t count,
                         tg_graph** graph) {
  return Guard(graph, [=]() -> absl::StatusOr<tg_graph*> {
    TG_ASSIGN_OR_RETURN(const RuntimeHandle* const owner, runtimes.Find(runtime));
    TG_ASSIGN_OR_RETURN(const auto joining, StreamsOf(*owner->embedded, streams, count));
    TG_ASSIGN_OR_RETURN(GraphCapture capture,
                        GraphCapture::Begin(owner->embedded->runtime().shared_sync(), joining));
    return graphs.Add(std::make_unique<GraphHandle>(
        GraphHandle{owner->dependents.Add(), owner->embedded.get(), std::move(capture)}));
  });
}

tg_status tg_graph_begin_sharing(tg_graph* other, const tg_stream* streams, size_t count,
                                 tg_graph** graph) {
  return Guard(graph, [=]() -> absl::StatusOr<tg_graph*> {
    TG_ASSIGN_OR_RETURN(const GraphHandle* const first, graphs.Find(other));
    TG_ASSIGN_OR_RETURN(const auto joining, StreamsOf(*first->runtime, streams, count));
    TG_ASSIGN_OR_RETURN(GraphCapture capture, first->capture.BeginSharing(joining));
    return graphs.Add(std::make_unique<GraphHandle>(
        GraphHandle{first->token, first->runtime, std::move(capture)}));
  });
}

tg_status tg_graph_end(tg_graph* graph) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(GraphHandle* const handle, graphs.Find(graph));
    return handle->capture.End();
  });
}

tg_status tg_graph_use(tg_graph* graph, tg_stream stream) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(GraphHandle* const handle, graphs.Find(graph));
    TG_ASSIGN_OR_RETURN(const Stream launcher, handle->runtime->Resolve(stream));
    return handle->capture.Use(launcher);
  });
}

tg_status tg_graph_close(tg_graph* graph) {
  return Guard([=] { return graphs.Close(graph); });
}
