// The stand-in's streams, each a thread with a queue. REQUIRES: the driver's mutex is held.

#ifndef TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_
#define TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "tidegate/tests/fake_cuda/control.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/memory.h"
#include "tidegate/tests/fake_cuda/observer.h"

namespace tidegate::fake_cuda {

struct Stream;

// The first `count` operations of a stream. With no stream it is complete.
struct Position {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
  Mark mark;
};

struct Operation {
  std::vector<Position> after;
  // Runs without the mutex.
  std::function<void()> work;
  // Let go of before any event shows the work as complete.
  std::vector<std::shared_ptr<Block>> memory;
  // A host function's argument.
  void* data = nullptr;
  Footprint footprint;
  // It does not start until the host asks for its completion, or for that of work behind it.
  bool late = false;
};

struct Stream {
  // The legacy stream and the blocking streams of one context wait for each other. Per-thread
  // streams are blocking.
  enum class Kind : uint8_t { kNonBlocking, kBlocking, kLegacy };

  Kind kind = Kind::kNonBlocking;
  int device = 0;
  // Also its lane.
  uint64_t id = 0;
  std::deque<Operation> queue;
  uint64_t submitted = 0;
  uint64_t completed = 0;
  // The host has asked for the completion of this many operations.
  uint64_t demanded = 0;
  bool destroyed = false;
  std::condition_variable_any changed;
};

std::shared_ptr<Stream> FindStream(CUstream handle);
// Aborts unless the stream is in the current context and may be used now.
std::shared_ptr<Stream> UseStream(CUstream handle);

// Queues the operation, or captures it if the stream is capturing. Fails if that capture is
// invalid.
CUresult Enqueue(CUstream handle, Operation operation);
// Where all that is submitted to the stream so far ends. Aborts if it is capturing.
Position End(CUstream handle);
// The same for every stream of the device, destroyed ones too.
std::vector<Position> Ends(int device);
// Lets the late operations before the position start.
void Demand(const Position& position);
// Whether the position is complete. If not, it is demanded.
bool Query(const Position& position);

// These three let go of the mutex while they wait.
void Synchronize(const Position& position);
void Synchronize(CUstream handle);
void DrainStreams(int device);

// A number that no stream and no other lane has.
Lane NewLane();

void ResetStreams(int device);
void CountStreams(Usage& usage);

// events.cc
int DeviceOf(CUevent handle);
// Where the event was last recorded. Nothing if that record was captured.
std::optional<Position> RecordedPosition(CUevent handle);
void ResetEvents(int device);
void CountEvents(Usage& usage);

}  // namespace tidegate::fake_cuda

#endif  // TIDEGATE_TESTS_FAKE_CUDA_STREAMS_H_
