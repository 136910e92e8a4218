#include "tidegate/device/host/internal/streams.h"

#include <atomic>
#include <utility>

#include "absl/strings/str_format.h"
#include "tidegate/base/status.h"
#include "tidegate/device/internal/event_checks.h"

namespace tidegate::internal {
namespace {

// Ids are unique in the process, so that one backend refuses the handles of another.
uint64_t NewStreamId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

absl::Status Unknown(std::string_view kind, const void* handle) {
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s %p was destroyed, or is not one that this host backend created", kind, handle));
}

absl::Status WrongDevice(StreamHandle stream, int actual, int wanted) {
  return absl::InvalidArgumentError(
      absl::StrFormat("stream %p is on device %d, not device %d", stream.native, actual, wanted));
}

}  // namespace

HostStreams::~HostStreams() {
  for (const auto& [handle, stream] : streams_) stream.queue->Close();
}

absl::StatusOr<StreamHandle> HostStreams::CreateStream(int device, std::string_view name) {
  TG_ASSIGN_OR_RETURN(std::shared_ptr<WorkQueue> queue, WorkQueue::Start(name));
  const StreamHandle stream{.native = reinterpret_cast<void*>(NewStreamId()), .device = device};
  const MutexLock lock(mutex_);
  streams_.emplace(stream.native, Stream{.device = device, .queue = std::move(queue)});
  return stream;
}

absl::Status HostStreams::DestroyStream(StreamHandle stream) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<WorkQueue> queue, Find(stream));
  queue->Close();
  const MutexLock lock(mutex_);
  streams_.erase(stream.native);
  return absl::OkStatus();
}

absl::StatusOr<StreamInfo> HostStreams::DescribeStream(StreamHandle stream) {
  TG_RETURN_IF_ERROR(Find(stream).status());
  return StreamInfo{.id = reinterpret_cast<uintptr_t>(stream.native)};
}

absl::Status HostStreams::Submit(StreamHandle stream, WorkQueue::Task task) {
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<WorkQueue> queue, Find(stream));
  return queue->Submit(std::move(task)) ? absl::OkStatus() : Unknown("stream", stream.native);
}

EventHandle HostStreams::CreateEvent(int device, bool timed) {
  auto event = std::make_unique<Event>();
  event->timed = timed;
  const EventHandle handle{.native = event.get(), .device = device};
  const MutexLock lock(mutex_);
  events_.emplace(handle.native, std::move(event));
  return handle;
}

absl::Status HostStreams::DestroyEvent(EventHandle event) {
  const MutexLock lock(mutex_);
  return events_.erase(event.native) == 1 ? absl::OkStatus() : Unknown("event", event.native);
}

absl::Status HostStreams::RecordEvent(EventHandle event, StreamHandle stream) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(event));
  TG_ASSIGN_OR_RETURN(std::shared_ptr<WorkQueue> queue, Find(stream));
  if (stream.device != event.device) return WrongDevice(stream, stream.device, event.device);
  std::shared_ptr<absl::Duration> time;
  if (state->timed) {
    time = std::make_shared<absl::Duration>();
    const auto read_clock = [time, clock = &clock_] { *time = clock->Now(); };
    // An idle stream has reached the event already, so its thread need not be woken.
    if (queue->HasFinished(queue->submitted())) {
      read_clock();
    } else if (!queue->Submit(read_clock)) {
      return Unknown("stream", stream.native);
    }
  }
  // Swapping lets the previous queue be destroyed outside the lock, if this is its last reference.
  const MutexLock lock(state->mutex);
  state->recorded.count = queue->submitted();
  state->recorded.queue.swap(queue);
  state->time.swap(time);
  return absl::OkStatus();
}

absl::StatusOr<bool> HostStreams::QueryEvent(EventHandle event) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(event));
  const MutexLock lock(state->mutex);
  return state->recorded.reached();
}

absl::StatusOr<absl::Duration> HostStreams::ElapsedTime(EventHandle from, EventHandle to) {
  TG_RETURN_IF_ERROR(CheckSameClock(from, to));
  TG_ASSIGN_OR_RETURN(const absl::Duration start, TimeOf(from));
  TG_ASSIGN_OR_RETURN(const absl::Duration end, TimeOf(to));
  return end - start;
}

absl::StatusOr<absl::Duration> HostStreams::TimeOf(EventHandle event) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(event));
  const MutexLock lock(state->mutex);
  if (state->time == nullptr) {
    return absl::InvalidArgumentError(
        absl::StrFormat("event %p is not a timed event that was recorded", event.native));
  }
  if (!state->recorded.reached()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("event %p is not complete yet. Query it first", event.native));
  }
  return *state->time;
}

absl::Status HostStreams::WaitEvent(StreamHandle stream, EventHandle event) {
  TG_ASSIGN_OR_RETURN(Event* const state, Find(event));
  TG_ASSIGN_OR_RETURN(const std::shared_ptr<WorkQueue> queue, Find(stream));
  Position awaited;
  {
    const MutexLock lock(state->mutex);
    awaited = state->recorded;
  }
  if (awaited.queue == queue || awaited.reached()) return absl::OkStatus();
  return Submit(stream,
                [awaited = std::move(awaited)] { awaited.queue->AwaitFinished(awaited.count); });
}

bool HostStreams::WakeOnCompletion(EventHandle event, WorkQueue::Task wake) {
  const absl::StatusOr<Event*> found = Find(event);
  if (!found.ok()) return false;
  Event& state = **found;
  MutexLock lock(state.mutex);
  const Position awaited = state.recorded;
  lock.Unlock();
  if (awaited.reached()) {
    std::move(wake)();
  } else {
    awaited.queue->WakeWhenFinished(awaited.count, std::move(wake));
  }
  return true;
}

absl::StatusOr<std::shared_ptr<WorkQueue>> HostStreams::Find(StreamHandle stream) {
  const MutexLock lock(mutex_);
  const auto found = streams_.find(stream.native);
  if (found == streams_.end()) return Unknown("stream", stream.native);
  const auto& [device, queue] = found->second;
  if (device != stream.device) return WrongDevice(stream, device, stream.device);
  return queue;
}

absl::StatusOr<HostStreams::Event*> HostStreams::Find(EventHandle event) {
  if (event.native == nullptr) return Unknown("event", nullptr);
  return static_cast<Event*>(event.native);
}

}  // namespace tidegate::internal
