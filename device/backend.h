// The thin layer over a driver: streams, events, memory, copies and kernels.
//
// A backend tracks no lifetimes. Its caller must keep memory alive until the work on that memory is
// complete; the layers above exist to do that.
//
// Every method is thread-safe. All submissions and records on one stream are ordered as if by one
// mutex, and none of them waits for the stream. Work that runs on a stream must not call the
// backend or anything above it.
//
// kAborted means that the device has failed for good, and that nobody can know how much of its work
// ran. After any other error, the call had no effect.

#ifndef TIDEGATE_DEVICE_BACKEND_H_
#define TIDEGATE_DEVICE_BACKEND_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/annotation.h"
#include "tidegate/device/handles.h"
#include "tidegate/device/kernel.h"

namespace tidegate {

struct DeviceInfo {
  // The name that Runtime::Open() takes, such as "host" or "cuda:0".
  std::string name;
  // A name to show to people, such as "NVIDIA H100".
  std::string description;
  Bytes memory;
  // The unit in which memory is mapped: a power of two, at least 256 bytes.
  Bytes granule;
  // Whether Reserve() and Map() work. Allocate() always does.
  bool can_map = false;
  // Whether the CPU can read and write the device's memory.
  bool host_accessible = false;
  // Whether each physical allocation is costly, so that MapExtent() is worth using.
  bool has_extents = false;
};

struct StreamInfo {
  // No two streams of one backend share an id, even if a destroyed stream's handle is reused.
  uint64_t id = 0;
  // Whether the handle names a different stream on each thread, as CUDA's per-thread handle does.
  // One thread then cannot record an event on another thread's stream.
  bool thread_relative = false;
  // Whether this is the device's default stream, like CUDA's legacy stream: it is never destroyed,
  // and its handle is the same on every device. Recording an event on it can break another stream's
  // graph capture; DescribeStream() fails while it would.
  bool device_default = false;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual int device_count() const = 0;
  virtual absl::StatusOr<DeviceInfo> DescribeDevice(int device) = 0;

  // Runs `calls` and returns its status. A backend that must set the thread up for each call, as
  // CUDA's makes a context current, does so once for all that `calls` does on `device`. `calls`
  // must not block, and may reach the driver only through this backend.
  virtual absl::Status Batch(int /*device*/, absl::FunctionRef<absl::Status()> calls) {
    return calls();
  }

  // --- Streams

  virtual absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) = 0;
  // Returns at once. Work that is queued still runs.
  virtual absl::Status DestroyStream(StreamHandle stream) = 0;
  // Also accepts streams that were created outside the library. Fails if the stream is not on the
  // device that its handle names.
  virtual absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) = 0;

  // --- Events

  virtual absl::StatusOr<EventHandle> CreateEvent(int device) = 0;
  // Waits on the event that are already queued are not affected.
  virtual absl::Status DestroyEvent(EventHandle event) = 0;
  // Marks the end of the work submitted to the stream so far, replacing the event's earlier record.
  // REQUIRES: the event and the stream are on one device.
  virtual absl::Status RecordEvent(EventHandle event, StreamHandle stream) = 0;
  // Whether the work before the last record is complete. True for an event never recorded.
  virtual absl::StatusOr<bool> QueryEvent(EventHandle event) = 0;
  // Makes later work on `stream` wait for the event's current record, which may be on another
  // device.
  virtual absl::Status WaitEvent(StreamHandle stream, EventHandle event) = 0;
  // Makes later work on `to` wait for the work submitted to `from` so far, using the event `via`.
  // Unlike RecordEvent() it is allowed during a graph capture, so `via` may not be queried until it
  // has been recorded again.
  virtual absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) {
    const absl::Status recorded = RecordEvent(via, from);
    return recorded.ok() ? WaitEvent(to, via) : recorded;
  }
  // Asks for `wake` to be called when the event's current record completes, and returns false if
  // the backend cannot do that. It neither blocks nor holds up any stream. A wake-up is a hint: it
  // may come early, late or never, and only QueryEvent() says what is complete.
  //
  // `wake` may run on any thread, inside this call or after the backend is gone. It must be brief,
  // and must not call the backend. The event may be recorded again or destroyed in the meantime,
  // but must never be given to Link().
  virtual bool WakeOnCompletion(EventHandle /*event*/, absl::AnyInvocable<void() &&> /*wake*/) {
    return false;
  }

  // Creates an event that also notes the time at which its stream reaches it. It costs more than a
  // plain event, and is used and destroyed in the same way. A backend without timed events returns
  // kUnimplemented, and stalls are then measured on the caller's clock.
  virtual absl::StatusOr<EventHandle> CreateTimedEvent(int /*device*/) {
    return absl::UnimplementedError("this backend has no timed events");
  }
  // The time from `from` to `to`, which is negative if `to` was reached first. They may be on
  // different streams. kInvalidArgument unless both are timed events of one device that were
  // recorded, and kFailedPrecondition if one is not complete yet. It does not block.
  virtual absl::StatusOr<absl::Duration> ElapsedTime(EventHandle /*from*/, EventHandle /*to*/) {
    return absl::UnimplementedError("this backend has no timed events");
  }

  // --- Memory. Running out is kResourceExhausted. The calls that give memory back may be slow, and
  // REQUIRE that all work on that memory is complete.

  // Allocates device memory, aligned to 256 bytes. REQUIRES: size > 0.
  virtual absl::StatusOr<std::byte*> Allocate(int device, Bytes size) = 0;
  virtual absl::Status Free(int device, std::byte* address, Bytes size) = 0;

  // Reserves an address range with no memory behind it. In these five calls, addresses and sizes
  // are whole granules, and each granule of a range can be mapped or unmapped on its own.
  virtual absl::StatusOr<std::byte*> Reserve(int device, Bytes size) = 0;
  // REQUIRES: nothing in the range is mapped.
  virtual absl::Status Unreserve(int device, std::byte* address, Bytes size) = 0;
  virtual absl::Status Map(int device, std::byte* address, Bytes size) = 0;
  // Maps the range as one physical allocation, an extent. Unmap() must later cover each extent
  // whole, and may cover several extents and granules at once. On a device that has extents, an
  // Unmap() that would cut one is kInvalidArgument.
  virtual absl::Status MapExtent(int device, std::byte* address, Bytes size) {
    return Map(device, address, size);
  }
  virtual absl::Status Unmap(int device, std::byte* address, Bytes size) = 0;

  // Lets kernels on `device` use all present and future memory of the device `owner`. Copies work
  // without this call. kFailedPrecondition if the hardware has no peer access.
  virtual absl::Status EnablePeerAccess(int device, int owner) = 0;

  // Page-locks whole pages of the caller's host memory, for every device. Pinned ranges may not
  // overlap.
  virtual absl::Status Pin(std::byte* address, Bytes size) = 0;
  virtual absl::Status Unpin(std::byte* address, Bytes size) = 0;

  // --- Work

  // Copies between any two places: host memory or any device's. REQUIRES: they do not overlap.
  // With pageable host memory it may block the caller.
  virtual absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) = 0;
  // REQUIRES: `to` is device memory.
  virtual absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) = 0;
  // Runs `function` on another thread when the stream reaches it. The stream's later work waits
  // until it returns. After a device failure it may never run.
  virtual absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) = 0;
  // Loads a kernel ahead of its first launch, because loading may wait for the whole device.
  virtual absl::Status LoadKernel(int device, const Kernel& kernel) = 0;
  virtual absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                              std::span<const std::byte> parameters) = 0;

  // --- Observation

  // Whether Annotate() or Notify() does anything. The answer never changes, so callers ask once.
  virtual bool wants_annotations() const { return false; }
  virtual void Annotate(const Annotation& /*annotation*/) {}
  // Called only if wants_annotations() is true.
  virtual void Notify(const Notice& /*notice*/) {}
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_BACKEND_H_
