// Stream capture. Where the real driver would invalidate a capture, the stand-in aborts, except for
// two mistakes that a library cannot always foresee: a capturing stream's wait on uncaptured work,
// and a record on the legacy stream while a blocking stream captures.
// REQUIRES: the driver's mutex is held.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_CAPTURE_H_
#define TIDEGATE_TESTS_FAKE_CUDA_CAPTURE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {

struct Capture;

// The lane of the stream on which a capture began. Any other node's lane is its stream's id.
inline constexpr Lane kOriginLane = 0;

// A vector clock: for each lane, the index of its last node that is followed, directly or not.
using Frontier = std::map<Lane, size_t>;

struct Node {
  Lane lane = kOriginLane;
  Frontier after;
  std::function<void()> work;
  // A graph does not keep its memory alive. Of mapped memory it knows only the addresses, so a
  // launch uses whatever is mapped there by then.
  std::vector<std::weak_ptr<Block>> memory;
  std::vector<Access> mapped;
  Footprint footprint;
};

// What a capturing stream's next node will follow. An event recorded on the stream holds a copy.
struct CapturedPosition {
  std::shared_ptr<Capture> capture;
  Frontier after;
};

// Nothing unless the stream is capturing.
std::optional<CapturedPosition> CapturedEnd(const Stream& stream);
inline bool IsCapturing(const Stream& stream) { return CapturedEnd(stream).has_value(); }
// The same for all streams of one capture, and never reused. REQUIRES: the stream is capturing.
uint64_t CaptureId(const Stream& stream);
bool BlockingStreamIsCapturing(int device);

// An invalidated capture takes no more work, and ends without a graph.
// REQUIRES: the stream is capturing.
void InvalidateCapture(const Stream& stream);
void InvalidateBlockingCaptures(int device);
bool CaptureIsInvalidated(const Stream& stream);

// REQUIRES: the stream is capturing.
void CaptureOperation(const Stream& stream, const Operation& operation);
// Pulls the stream into the capture if it is not part of it yet.
void CaptureWait(const Stream& stream, const CapturedPosition& position);

// Whether some capture keeps the calling thread from allocating, freeing and querying.
bool CaptureForbidsUnsafeCalls();
// Invalidates those captures, as such a call does.
void InvalidateForbiddingCaptures();

// graphs.cc
CUgraph AddGraph(std::vector<Node> nodes);
size_t CountNodes(CUgraph graph);
void CountGraphs(Usage& usage);

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_CAPTURE_H_
