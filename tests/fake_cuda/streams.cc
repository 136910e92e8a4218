#include "tidegate/tests/fake_cuda/streams.h"

#include <algorithm>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::fake_cuda {
namespace {

struct Stream;

// The first `count` operations of a stream. With no stream it is complete.
struct Position {
  std::shared_ptr<Stream> stream;
  uint64_t count = 0;
};

struct Operation {
  Position after;
  std::function<void()> work;
  // A host function's argument.
  void* data = nullptr;
};

struct Stream {
  int device = 0;
  uint64_t id = 0;
  std::deque<Operation> queue;
  uint64_t submitted = 0;
  uint64_t completed = 0;
  bool capturing = false;
  bool destroyed = false;
  std::condition_variable_any changed;
};

struct Event {
  int device = 0;
  Position position;
};

struct Streams {
  std::map<CUstream, std::shared_ptr<Stream>> created;
  // By device and thread number. The legacy stream is thread 0's. They do not wait for each other,
  // as the real ones do.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<Stream>> defaults;
  // Includes destroyed streams that still have work.
  std::set<std::shared_ptr<Stream>> running;
  std::map<CUevent, Event> events;
  // The arguments of host functions that a failure kept from running. Nobody can free them, so
  // they are kept where a leak checker sees them.
  std::vector<void*> abandoned;
  uint64_t next_number = 0x10000;
};

uint64_t NextNumber() { return Shared<Streams>().next_number++; }

bool IsComplete(const Position& position) {
  return position.stream == nullptr || position.stream->completed >= position.count;
}

void Await(const Position& position) {
  while (!IsComplete(position)) position.stream->changed.wait(Shared<Driver>().mutex);
}

void Serve(const std::shared_ptr<Stream>& stream) {
  BecomeStreamThread();
  auto& driver = Shared<Driver>();
  std::unique_lock lock(driver.mutex);
  while (true) {
    stream->changed.wait(lock, [&] { return stream->destroyed || !stream->queue.empty(); });
    if (stream->queue.empty()) break;
    const Operation& operation = stream->queue.front();
    Await(operation.after);
    if (operation.work && driver.contexts[stream->device].failure == CUDA_SUCCESS) {
      lock.unlock();
      operation.work();
      lock.lock();
    } else if (operation.data != nullptr) {
      Shared<Streams>().abandoned.push_back(operation.data);
    }
    stream->queue.pop_front();
    ++stream->completed;
    stream->changed.notify_all();
  }
  Shared<Streams>().running.erase(stream);
}

std::shared_ptr<Stream> Start() {
  auto stream = std::make_shared<Stream>();
  stream->device = CurrentDevice();
  stream->id = NextNumber();
  Shared<Streams>().running.insert(stream);
  std::thread(Serve, stream).detach();
  return stream;
}

void Stop(Stream& stream) {
  stream.destroyed = true;
  stream.changed.notify_all();
}

std::shared_ptr<Stream> FindCreated(CUstream handle) {
  const auto found = Shared<Streams>().created.find(handle);
  Require(found != Shared<Streams>().created.end(), "the stream was destroyed or never created");
  return found->second;
}

std::shared_ptr<Stream> Find(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return FindCreated(handle);
  }
  thread_local const uint64_t thread = NextNumber();
  auto& stream =
      Shared<Streams>().defaults[{CurrentDevice(), handle == CU_STREAM_PER_THREAD ? thread : 0}];
  if (stream == nullptr) stream = Start();
  return stream;
}

// Where all that is submitted to the stream so far ends.
Position End(CUstream handle) {
  const std::shared_ptr<Stream> stream = Find(handle);
  Require(stream->device == CurrentDevice(), "the stream is not in the current context");
  Require(!stream->capturing, "the stream is capturing a graph");
  return {.stream = stream, .count = stream->submitted};
}

void Submit(CUstream handle, Operation operation) {
  const std::shared_ptr<Stream> stream = End(handle).stream;
  stream->queue.push_back(std::move(operation));
  ++stream->submitted;
  stream->changed.notify_all();
}

Event& Find(CUevent handle) {
  const auto found = Shared<Streams>().events.find(handle);
  Require(found != Shared<Streams>().events.end(), "the event was destroyed or never created");
  return found->second;
}

Event& FindOwn(CUevent handle) {
  Event& event = Find(handle);
  Require(event.device == CurrentDevice(), "the event is not in the current context");
  return event;
}

CUresult StreamCreate(CUstream* handle, unsigned int flags) {
  Require(flags == CU_STREAM_NON_BLOCKING, "a blocking stream would wait on the legacy stream");
  // The lowest free handle, so that a destroyed stream's is reused at once.
  auto& created = Shared<Streams>().created;
  uintptr_t number = 0x1000;
  while (created.contains(ToHandle<CUstream>(number))) ++number;
  *handle = ToHandle<CUstream>(number);
  created[*handle] = Start();
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamCreate, 2000, kRelaxed);

CUresult StreamDestroy(CUstream handle) {
  Stop(*FindCreated(handle));
  Shared<Streams>().created.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamDestroy, 4000, kRelaxed);

CUresult StreamGetCtx(CUstream handle, CUcontext* context) {
  *context = ContextOf(Find(handle)->device);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamGetCtx, 9020, kContext);

CUresult StreamGetId(CUstream handle, unsigned long long* id) {  // NOLINT(google-runtime-int)
  *id = End(handle).stream->id;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamGetId, 12000, kContext);

CUresult StreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  *status =
      Find(handle)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamIsCapturing, 10000, kContext);

CUresult StreamWaitEvent(CUstream handle, CUevent event, unsigned int flags) {
  Require(flags == CU_EVENT_WAIT_DEFAULT, "the flag is valid only during a capture");
  Submit(handle, {.after = Find(event).position});
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamWaitEvent, 3020, kContext);

CUresult LaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  Submit(handle, {.work = [=] { function(data); }, .data = data});
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(LaunchHostFunc, 10000, kContext);

CUresult EventCreate(CUevent* handle, unsigned int flags) {
  Require(flags == CU_EVENT_DISABLE_TIMING, "the stand-in has only untimed events");
  *handle = ToHandle<CUevent>(NextNumber());
  Shared<Streams>().events[*handle] = {.device = CurrentDevice()};
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventCreate, 2000, kRelaxed);

CUresult EventDestroy(CUevent handle) {
  FindOwn(handle);
  Shared<Streams>().events.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventDestroy, 4000, kRelaxed);

CUresult EventRecord(CUevent handle, CUstream stream) {
  FindOwn(handle).position = End(stream);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(EventRecord, 2000, kContext);

CUresult EventQuery(CUevent handle) {
  return IsComplete(FindOwn(handle).position) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}
FAKE_CUDA_EXPORT(EventQuery, 2000, kRelaxed);

}  // namespace

void Enqueue(CUstream handle, std::function<void()> work) {
  Submit(handle, {.work = std::move(work)});
}

void Synchronize(CUstream handle) { Await(End(handle)); }

void DrainStreams(int device) {
  // A copy, because streams leave the set while this waits.
  const std::set<std::shared_ptr<Stream>> running = Shared<Streams>().running;
  for (const std::shared_ptr<Stream>& stream : running) {
    if (stream->device == device) Await({.stream = stream, .count = stream->submitted});
  }
}

void ResetStreams(int device) {
  auto& streams = Shared<Streams>();
  for (const std::shared_ptr<Stream>& stream : streams.running) {
    if (stream->device == device) Stop(*stream);
  }
  const auto stopped = [](const auto& entry) { return entry.second->destroyed; };
  std::erase_if(streams.created, stopped);
  std::erase_if(streams.defaults, stopped);
  std::erase_if(streams.events, [&](const auto& entry) { return entry.second.device == device; });
}

void CountStreams(Usage& usage) {
  usage.streams = static_cast<int>(Shared<Streams>().created.size());
  usage.events = static_cast<int>(Shared<Streams>().events.size());
}

void SetCapturing(CUstream handle, bool capturing) { FindCreated(handle)->capturing = capturing; }

bool AnyStreamIsCapturing() {
  return std::ranges::any_of(Shared<Streams>().created,
                             [](const auto& entry) { return entry.second->capturing; });
}

}  // namespace tidegate::fake_cuda
