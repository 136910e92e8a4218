#include "tidegate/sync/graph_capture.h"

#include "tidegate/base/status.h"
#include "tidegate/sync/internal/graph.h"
#include "tidegate/sync/internal/service.h"

namespace tidegate {
namespace {

absl::Status Incomplete() {
  return absl::InvalidArgumentError("a capture needs a SyncManager and at least one stream");
}

}  // namespace

absl::StatusOr<GraphCapture> GraphCapture::Begin(std::shared_ptr<SyncManager> sync,
                                                 std::span<const Stream> streams) {
  if (sync == nullptr || streams.empty()) return Incomplete();
  auto graph = std::make_shared<internal::Graph>(*sync, *sync->service_);
  return Join(std::move(sync), std::move(graph), streams);
}

absl::StatusOr<GraphCapture> GraphCapture::BeginSharing(std::span<const Stream> streams) const {
  TG_RETURN_IF_ERROR(Check());
  if (streams.empty()) return Incomplete();
  return Join(sync_, graph_, streams);
}

absl::StatusOr<GraphCapture> GraphCapture::Join(std::shared_ptr<SyncManager> sync,
                                                std::shared_ptr<internal::Graph> graph,
                                                std::span<const Stream> streams) {
  TG_RETURN_IF_ERROR(graph->BeginCapture());
  GraphCapture capture;
  capture.sync_ = std::move(sync);
  capture.graph_ = std::move(graph);
  capture.capturing_ = true;
  for (const Stream& stream : streams) TG_RETURN_IF_ERROR(capture.graph_->Announce(stream));
  return capture;
}

GraphCapture::~GraphCapture() {
  if (End().ok()) graph_->Release();
}

absl::Status GraphCapture::End() {
  TG_RETURN_IF_ERROR(Check());
  if (std::exchange(capturing_, false)) graph_->EndCapture();
  return absl::OkStatus();
}

absl::Status GraphCapture::Use(const Stream& stream) {
  TG_RETURN_IF_ERROR(Check());
  return graph_->Use(stream);
}

absl::Status GraphCapture::Check() const {
  if (graph_ == nullptr) return absl::FailedPreconditionError("the GraphCapture is empty");
  return sync_->service_->process().Check();
}

absl::StatusOr<UntrackedWork> UntrackedWork::Begin(std::shared_ptr<SyncManager> sync) {
  TG_RETURN_IF_ERROR(sync->service_->process().Check());
  const auto graph = std::make_shared<internal::Graph>(*sync, *sync->service_);
  UntrackedWork work;
  TG_ASSIGN_OR_RETURN(work.graph_, GraphCapture::Join(std::move(sync), graph, {}));
  TG_ASSIGN_OR_RETURN(work.point_, graph->AddPoint());
  TG_RETURN_IF_ERROR(work.graph_.End());
  return work;
}

}  // namespace tidegate
