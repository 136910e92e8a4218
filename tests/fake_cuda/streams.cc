#include "tidegate/tests/fake_cuda/streams.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"

namespace tidegate::fake_cuda {
namespace {

using Kind = Stream::Kind;

struct Streams {
  std::map<CUstream, std::shared_ptr<Stream>> created;
  // By device and thread number. The legacy stream is thread 0's.
  std::map<std::pair<int, uint64_t>, std::shared_ptr<Stream>> defaults;
  // Includes destroyed streams that still have work.
  std::set<std::shared_ptr<Stream>> running;
  // The arguments of host functions that a failure kept from running. Nobody can free them, so
  // they are kept where a leak checker sees them.
  std::vector<void*> abandoned;
  // By device, the ends of destroyed streams, which a wait for the whole device covers too.
  std::map<int, std::vector<Mark>> destroyed_ends;
  // Those of them that were blocking, until the legacy stream has followed them.
  std::map<int, std::vector<Mark>> destroyed_blocking_ends;
  uint64_t next_number = 0x10000;
};

bool IsComplete(const Position& position) {
  return position.stream == nullptr || position.stream->completed >= position.count;
}

// Without the waits that the legacy stream's rules would add.
Position Tail(const std::shared_ptr<Stream>& stream) {
  return {.stream = stream, .count = stream->submitted, .mark = observer().MarkEnd(stream->id)};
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
    for (const Position& position : operation.after) Await(position);
    stream->changed.wait(lock,
                         [&] { return !operation.late || stream->demanded > stream->completed; });
    if (operation.work && driver.contexts[stream->device].failure == CUDA_SUCCESS) {
      lock.unlock();
      operation.work();
      lock.lock();
    } else if (operation.data != nullptr) {
      Shared<Streams>().abandoned.push_back(operation.data);
    }
    stream->queue.pop_front();
    ++stream->completed;
    // A waiter that is woken under the mutex would at once block on it, and have to be woken again.
    lock.unlock();
    stream->changed.notify_all();
    lock.lock();
  }
  Shared<Streams>().running.erase(stream);
}

std::shared_ptr<Stream> Start(Kind kind, const std::string& name) {
  auto stream = std::make_shared<Stream>();
  stream->kind = kind;
  stream->device = CurrentDevice();
  stream->id = NewLane();
  observer().Begin(stream->id, name + " of cuda:" + std::to_string(stream->device));
  Shared<Streams>().running.insert(stream);
  std::thread(Serve, stream).detach();
  return stream;
}

void Stop(const std::shared_ptr<Stream>& stream) {
  const Position end = Tail(stream);
  Demand(end);
  if (end.mark != nullptr) {
    Shared<Streams>().destroyed_ends[stream->device].push_back(end.mark);
    if (stream->kind == Kind::kBlocking)
      Shared<Streams>().destroyed_blocking_ends[stream->device].push_back(end.mark);
  }
  observer().End(stream->id);
  stream->destroyed = true;
  stream->changed.notify_all();
}

std::shared_ptr<Stream> FindCreated(CUstream handle) {
  const auto found = Shared<Streams>().created.find(handle);
  Require(found != Shared<Streams>().created.end(), "the stream was destroyed or never created");
  return found->second;
}

// Applies the legacy stream's rules to the stream's next operation, and returns the unfinished work
// that they put before it.
std::vector<Position> ImplicitWaits(const Stream& stream) {
  std::vector<Position> waits;
  if (stream.kind == Kind::kNonBlocking) return waits;
  const Kind partner = stream.kind == Kind::kLegacy ? Kind::kBlocking : Kind::kLegacy;
  for (const std::shared_ptr<Stream>& other : Shared<Streams>().running) {
    if (other->kind != partner || other->device != stream.device) continue;
    const Position end = Tail(other);
    observer().Follow(stream.id, end.mark);
    if (!IsComplete(end)) waits.push_back(end);
  }
  if (stream.kind == Kind::kLegacy) {
    for (const Mark& mark :
         std::exchange(Shared<Streams>().destroyed_blocking_ends[stream.device], {}))
      observer().Follow(stream.id, mark);
  }
  return waits;
}

std::shared_ptr<Stream> UseUncaptured(CUstream handle) {
  std::shared_ptr<Stream> stream = UseStream(handle);
  Require(!IsCapturing(*stream), "the stream is capturing a graph");
  return stream;
}

CUresult StreamCreate(CUstream* handle, unsigned int flags) {
  Require(flags == CU_STREAM_DEFAULT || flags == CU_STREAM_NON_BLOCKING, "bad flags");
  // The lowest free handle, so that a destroyed stream's is reused at once. It is aligned as a
  // pointer is, since PyTorch takes an odd one for a stream of its own.
  auto& created = Shared<Streams>().created;
  uintptr_t number = 0x1000;
  while (created.contains(ToHandle<CUstream>(number))) number += 16;
  *handle = ToHandle<CUstream>(number);
  created[*handle] = Start(flags == CU_STREAM_DEFAULT ? Kind::kBlocking : Kind::kNonBlocking,
                           "stream " + std::to_string(number));
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamCreate, 2000, kRelaxed);

CUresult StreamDestroy(CUstream handle) {
  Require(!IsCapturing(*FindCreated(handle)), "the stream is capturing a graph");
  Stop(FindCreated(handle));
  Shared<Streams>().created.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamDestroy, 4000, kRelaxed);

CUresult StreamGetCtx(CUstream handle, CUcontext* context) {
  *context = ContextOf(FindStream(handle)->device);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamGetCtx, 9020, kContext);

CUresult StreamGetId(CUstream handle, unsigned long long* id) {  // NOLINT(google-runtime-int)
  *id = UseUncaptured(handle)->id;
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamGetId, 12000, kContext);

CUresult StreamSynchronize(CUstream handle) {
  Synchronize(handle);
  return Shared<Driver>().contexts[CurrentDevice()].failure;
}
FAKE_CUDA_EXPORT(StreamSynchronize, 2000, kRelaxed);

CUresult LaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
  const CUresult result = Enqueue(handle, {.work = [=] { function(data); }, .data = data});
  // The host may be waiting for the function itself, which the driver cannot see.
  Demand(Tail(UseStream(handle)));
  return result;
}
FAKE_CUDA_EXPORT(LaunchHostFunc, 10000, kContext);

}  // namespace

std::shared_ptr<Stream> FindStream(CUstream handle) {
  const bool per_thread = handle == CU_STREAM_PER_THREAD;
  if (handle != nullptr && handle != CU_STREAM_LEGACY && !per_thread) return FindCreated(handle);
  thread_local const uint64_t thread = NewLane();
  auto& stream = Shared<Streams>().defaults[{CurrentDevice(), per_thread ? thread : 0}];
  if (stream == nullptr) {
    stream = per_thread ? Start(Kind::kBlocking, "a per-thread stream")
                        : Start(Kind::kLegacy, "the default stream");
  }
  return stream;
}

std::shared_ptr<Stream> UseStream(CUstream handle) {
  std::shared_ptr<Stream> stream = FindStream(handle);
  Require(stream->device == CurrentDevice(), "the stream is not in the current context");
  Require(stream->kind != Kind::kLegacy || !BlockingStreamIsCapturing(stream->device),
          "the legacy stream may not be used while a blocking stream captures");
  return stream;
}

CUresult Enqueue(CUstream handle, Operation operation) {
  const std::shared_ptr<Stream> stream = UseStream(handle);
  if (CaptureIsInvalidated(*stream)) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (IsCapturing(*stream)) {
    CaptureOperation(*stream, operation);
    return CUDA_SUCCESS;
  }
  for (const Position& wait : operation.after) observer().Follow(stream->id, wait.mark);
  for (Position& wait : ImplicitWaits(*stream)) operation.after.push_back(std::move(wait));
  observer().Submit(stream->id, std::exchange(operation.footprint, {}));
  stream->queue.push_back(std::move(operation));
  ++stream->submitted;
  stream->changed.notify_all();
  return CUDA_SUCCESS;
}

Position End(CUstream handle) {
  const std::shared_ptr<Stream> stream = UseUncaptured(handle);
  if (!ImplicitWaits(*stream).empty()) Enqueue(handle, {});
  return Tail(stream);
}

void Demand(const Position& position) {
  std::vector<Position> pending = {position};
  while (!pending.empty()) {
    const Position next = std::move(pending.back());
    pending.pop_back();
    if (IsComplete(next) || next.count <= next.stream->demanded) continue;
    Stream& stream = *next.stream;
    for (uint64_t i = std::max(stream.demanded, stream.completed); i < next.count; ++i) {
      const std::vector<Position>& after = stream.queue[i - stream.completed].after;
      pending.insert(pending.end(), after.begin(), after.end());
    }
    stream.demanded = next.count;
    stream.changed.notify_all();
  }
}

bool Query(const Position& position) {
  if (!IsComplete(position)) {
    Demand(position);
    return false;
  }
  observer().Complete(position.mark);
  return true;
}

void Synchronize(const Position& position) {
  Demand(position);
  Await(position);
  observer().Complete(position.mark);
}

void Synchronize(CUstream handle) { Synchronize(End(handle)); }

std::vector<Position> Ends(int device) {
  std::vector<Position> ends;
  for (const std::shared_ptr<Stream>& stream : Shared<Streams>().running) {
    if (stream->device == device) ends.push_back(Tail(stream));
  }
  for (const Mark& mark : Shared<Streams>().destroyed_ends[device]) ends.push_back({.mark = mark});
  return ends;
}

void DrainStreams(int device) {
  // Streams come and go while this waits, so their ends are taken first.
  const std::vector<Position> ends = Ends(device);
  Shared<Streams>().destroyed_ends.erase(device);
  for (const Position& end : ends) Synchronize(end);
}

Lane NewLane() { return Shared<Streams>().next_number++; }

void ResetStreams(int device) {
  auto& streams = Shared<Streams>();
  for (const std::shared_ptr<Stream>& stream : streams.running) {
    if (stream->device != device) continue;
    Require(!IsCapturing(*stream), "a stream of the context is capturing a graph");
    if (!stream->destroyed) Stop(stream);
  }
  const auto stopped = [](const auto& entry) { return entry.second->destroyed; };
  std::erase_if(streams.created, stopped);
  std::erase_if(streams.defaults, stopped);
}

void CountStreams(Usage& usage) {
  usage.streams = static_cast<int>(Shared<Streams>().created.size());
}

}  // namespace tidegate::fake_cuda
