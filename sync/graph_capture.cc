#include "tidegate/sync/graph_capture.h"

#include "tidegate/base/status.h"
#include "tidegate/sync/internal/graph.h"
#include "tidegate/sync/internal/service.h"

namespace tidegate {

absl::StatusOr<GraphCapture> GraphCapture::Begin(std::shared_ptr<SyncManager> sync,
                                                 std::span<const Stream> streams) {
  if (sync == nullptr || streams.empty()) {
    return absl::InvalidArgumentError("a capture needs a SyncManager and at least one stream");
  }
  GraphCapture capture;
  capture.graph_ = std::make_shared<internal::Graph>(*sync, *sync->service_);
  capture.sync_ = std::move(sync);
  for (const Stream& stream : streams) TG_RETURN_IF_ERROR(capture.graph_->Announce(stream));
  return capture;
}

GraphCapture::~GraphCapture() {
  if (Check().ok()) graph_->Release();
}

absl::Status GraphCapture::End() {
  TG_RETURN_IF_ERROR(Check());
  graph_->End();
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

}  // namespace tidegate
