#include "tidegate/tests/fake_cuda/streams.h"

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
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
  uint64_t next_number = 0x10000;
};

uint64_t NextNumber() { return Shared<Streams>().next_number++; }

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

std::shared_ptr<Stream> Start(Kind kind) {
  auto stream = std::make_shared<Stream>();
  stream->kind = kind;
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

// The unfinished work that the legacy stream's rules put before the stream's next operation.
std::vector<Position> ImplicitWaits(const Stream& stream) {
  std::vector<Position> waits;
  if (stream.kind == Kind::kNonBlocking) return waits;
  const Kind partner = stream.kind == Kind::kLegacy ? Kind::kBlocking : Kind::kLegacy;
  for (const std::shared_ptr<Stream>& other : Shared<Streams>().running) {
    if (other->kind == partner && other->device == stream.device && !other->queue.empty()) {
      waits.push_back({.stream = other, .count = other->submitted});
    }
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
  // The lowest free handle, so that a destroyed stream's is reused at once.
  auto& created = Shared<Streams>().created;
  uintptr_t number = 0x1000;
  while (created.contains(ToHandle<CUstream>(number))) ++number;
  *handle = ToHandle<CUstream>(number);
  created[*handle] = Start(flags == CU_STREAM_DEFAULT ? Kind::kBlocking : Kind::kNonBlocking);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(StreamCreate, 2000, kRelaxed);

CUresult StreamDestroy(CUstream handle) {
  Require(!IsCapturing(*FindCreated(handle)), "the stream is capturing a graph");
  Stop(*FindCreated(handle));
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
  return Enqueue(handle, {.work = [=] { function(data); }, .data = data});
}
FAKE_CUDA_EXPORT(LaunchHostFunc, 10000, kContext);

}  // namespace

std::shared_ptr<Stream> FindStream(CUstream handle) {
  const bool per_thread = handle == CU_STREAM_PER_THREAD;
  if (handle != nullptr && handle != CU_STREAM_LEGACY && !per_thread) return FindCreated(handle);
  thread_local const uint64_t thread = NextNumber();
  auto& stream = Shared<Streams>().defaults[{CurrentDevice(), per_thread ? thread : 0}];
  if (stream == nullptr) stream = Start(per_thread ? Kind::kBlocking : Kind::kLegacy);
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
  for (Position& wait : ImplicitWaits(*stream)) operation.after.push_back(std::move(wait));
  stream->queue.push_back(std::move(operation));
  ++stream->submitted;
  stream->changed.notify_all();
  return CUDA_SUCCESS;
}

Position End(CUstream handle) {
  const std::shared_ptr<Stream> stream = UseUncaptured(handle);
  if (!ImplicitWaits(*stream).empty()) Enqueue(handle, {});
  return {.stream = stream, .count = stream->submitted};
}

bool IsComplete(const Position& position) {
  return position.stream == nullptr || position.stream->completed >= position.count;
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
    if (stream->device != device) continue;
    Require(!IsCapturing(*stream), "a stream of the context is capturing a graph");
    Stop(*stream);
  }
  const auto stopped = [](const auto& entry) { return entry.second->destroyed; };
  std::erase_if(streams.created, stopped);
  std::erase_if(streams.defaults, stopped);
}

void CountStreams(Usage& usage) {
  usage.streams = static_cast<int>(Shared<Streams>().created.size());
}

}  // namespace tidegate::fake_cuda
