#include "tidegate/tests/fake_cuda/capture.h"

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {

struct Capture {
  uint64_t id = 0;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread;
  // Null once the capture has ended.
  const Stream* origin = nullptr;
  std::vector<Node> nodes;
  bool invalidated = false;
};

namespace {

using Members = std::map<const Stream*, CapturedPosition>;

// The streams that are capturing. None of them can be destroyed.
Members& members() { return Shared<Members>(); }

bool FollowsEveryNode(const CapturedPosition& position) {
  const std::vector<Node>& nodes = position.capture->nodes;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto last = position.after.find(nodes[i].lane);
    if (last == position.after.end() || last->second < i) return false;
  }
  return true;
}

bool ForbidsUnsafeCalls(const Capture& capture) {
  const CUstreamCaptureMode mode = ThreadCaptureMode();
  if (mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
  }
  return mode == CU_STREAM_CAPTURE_MODE_GLOBAL && capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult StreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  const std::shared_ptr<Stream> stream = UseStream(handle);
  Require(stream->kind != Stream::Kind::kLegacy, "the legacy stream cannot be captured");
  Require(!IsCapturing(*stream), "the stream is already capturing");
  members()[stream.get()].capture = std::make_shared<Capture>(Capture{
      .id = NewLane(), .mode = mode, .thread = std::this_thread::get_id(), .origin = stream.get()});
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamBeginCapture, 10010, kContext);

CUresult StreamEndCapture(CUstream handle, CUgraph* graph) {
  const std::shared_ptr<Stream> stream = UseStream(handle);
  Require(IsCapturing(*stream), "the stream is not capturing");
  const CapturedPosition end = members()[stream.get()];
  Capture& capture = *end.capture;
  Require(capture.origin == stream.get(), "a capture ends on the stream where it began");
  Require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              capture.thread == std::this_thread::get_id(),
          "only a relaxed capture may end on another thread");
  Require(capture.invalidated || FollowsEveryNode(end), "a stream was not joined back");
  capture.origin = nullptr;
  std::erase_if(members(), [&](const auto& entry) { return entry.second.capture == end.capture; });
  *graph = capture.invalidated ? nullptr : AddGraph(std::move(capture.nodes));
  return capture.invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamEndCapture, 10000, kContext);

CUresult StreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  if ((handle == nullptr || handle == CU_STREAM_LEGACY) &&
      BlockingStreamIsCapturing(CurrentDevice())) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  const std::shared_ptr<Stream> stream = FindStream(handle);
  *status = IsCapturing(*stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  if (CaptureIsInvalidated(*stream)) *status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamIsCapturing, 10000, kContext);

}  // namespace

std::optional<CapturedPosition> CapturedEnd(const Stream& stream) {
  const auto found = members().find(&stream);
  if (found == members().end()) return std::nullopt;
  return found->second;
}

uint64_t CaptureId(const Stream& stream) { return members().at(&stream).capture->id; }

bool BlockingStreamIsCapturing(int device) {
  return std::ranges::any_of(members(), [&](const auto& entry) {
    return entry.first->device == device && entry.first->kind == Stream::Kind::kBlocking;
  });
}

void InvalidateCapture(const Stream& stream) { members().at(&stream).capture->invalidated = true; }

void InvalidateBlockingCaptures(int device) {
  for (const auto& [stream, end] : members()) {
    if (stream->device == device && stream->kind == Stream::Kind::kBlocking) {
      end.capture->invalidated = true;
    }
  }
}

bool CaptureIsInvalidated(const Stream& stream) {
  const auto found = members().find(&stream);
  return found != members().end() && found->second.capture->invalidated;
}

void CaptureOperation(const Stream& stream, const Operation& operation) {
  Require(operation.after.empty(), "a capturing stream may not wait on uncaptured work");
  CapturedPosition& end = members()[&stream];
  std::vector<Node>& nodes = end.capture->nodes;
  const Lane lane = end.capture->origin == &stream ? kOriginLane : stream.id;
  Node& node = nodes.emplace_back(Node{
      .lane = lane, .after = end.after, .work = operation.work, .footprint = operation.footprint});
  for (const std::shared_ptr<Block>& block : operation.memory) {
    if (!IsMapping(*block)) node.memory.push_back(block);
  }
  for (const Access& access : operation.footprint.accesses) {
    if (FindBlock(access.address, Place::Kind::kMapped)) node.mapped.push_back(access);
  }
  end.after[lane] = nodes.size() - 1;
}

void CaptureWait(const Stream& stream, const CapturedPosition& position) {
  Require(position.capture->origin != nullptr, "the event belongs to a capture that has ended");
  Require(stream.kind != Stream::Kind::kLegacy, "the legacy stream cannot be captured");
  const auto [member, joined] = members().try_emplace(&stream, position);
  Require(member->second.capture == position.capture, "two captures cannot be merged");
  for (const auto& [lane, node] : position.after) {
    size_t& last = member->second.after[lane];
    last = std::max(last, node);
  }
  // An empty node, so that even a stream with no work has to be joined back.
  if (joined) CaptureOperation(stream, {});
}

bool CaptureForbidsUnsafeCalls() {
  return std::ranges::any_of(
      members(), [](const auto& entry) { return ForbidsUnsafeCalls(*entry.second.capture); });
}

void InvalidateForbiddingCaptures() {
  for (const auto& [stream, end] : members()) {
    if (ForbidsUnsafeCalls(*end.capture)) end.capture->invalidated = true;
  }
}

}  // namespace tidegate::fake_cuda
