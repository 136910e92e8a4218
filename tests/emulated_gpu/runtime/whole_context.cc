// The driver's functions that cover all the streams of a context.

#include <map>
#include <utility>
#include <vector>

#include "tidegate/tests/emulated_gpu/runtime/entry.h"
#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::emulated_gpu {
namespace {

using fake_cuda::Export;
using fake_cuda::Position;

// For each device, a stream that does nothing but wait for the others.
struct Followers : std::map<int, CUstream> {};

CUresult CtxRecordEvent(CUcontext context, CUevent event) {
  const int device = fake_cuda::DeviceOf(context);
  const DeviceScope scope(device);
  std::vector<Position> ends = fake_cuda::Ends(device);
  CUresult result = CUDA_SUCCESS;
  for (const Position& end : ends) {
    if (end.stream == nullptr || !fake_cuda::IsCapturing(*end.stream)) continue;
    fake_cuda::InvalidateCapture(*end.stream);
    result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (result != CUDA_SUCCESS) return result;
  CUstream& follower = Shared<Followers>()[device];
  if (follower == nullptr) EMULATED_DRIVER(StreamCreate, 2000)(&follower, CU_STREAM_NON_BLOCKING);
  fake_cuda::Enqueue(follower, {.after = std::move(ends)});
  return EMULATED_DRIVER(EventRecord, 2000)(event, follower);
}
FAKE_CUDA_EXPORT(CtxRecordEvent, 12050, kInit);

CUresult CtxSynchronize() {
  fake_cuda::DrainStreams(fake_cuda::CurrentDevice());
  return static_cast<CUresult>(DeviceFailure());
}
FAKE_CUDA_EXPORT(CtxSynchronize, 2000, kRelaxed);

}  // namespace
}  // namespace tidegate::emulated_gpu
