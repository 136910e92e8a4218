// The thin layer over a driver: streams, events, memory, copies and kernels.
//
// A backend tracks no lifetimes. Whoever calls it keeps memory alive until the work on it is
// complete; the layers above exist to do that.
//
// Every method is thread-safe. All submissions and records on one stream are ordered as if by one
// mutex, and none of them waits for the stream. Work that runs on a stream must not call the
// backend or anything above it.
//
// kAborted means that the device has failed for good and its progress is unknown. After any other
// error the call had no effect.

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
  // "host" or "cuda:0", as Runtime::Open takes it.
  std::string name;
  // For people: "NVIDIA H100".
  std::string description;
  Bytes memory;
  // The unit in which memory is mapped: a power of two, at least 256 bytes.
  Bytes granule;
  // Whether Reserve() and Map() work. Allocate() always does.
  bool can_map = false;
  // Whether the processor can read and write the device's memory.
  bool host_accessible = false;
};

struct StreamInfo {
  // Never shared by two streams of one backend, even when a destroyed stream's handle is reused.
  uint64_t id = 0;
  // The handle is an alias whose meaning depends on the calling thread, as CUDA's per-thread handle
  // is. No other thread may record on its behalf.
  bool thread_relative = false;
  // It is the device's default stream, as CUDA's legacy stream is: it is never destroyed, and its
  // handle is the same on every device. A record on it can break another stream's graph capture.
  // DescribeStream() fails while that is so.
  bool device_default = false;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual int device_count() const = 0;
  virtual absl::StatusOr<DeviceInfo> DescribeDevice(int device) = 0;

  // Runs `calls` and returns its status. A backend whose calls each have to set the thread up, as
  // CUDA's do with the context, does that once for all that `calls` makes on `device`. It must not
  // wait, nor call the driver except through the backend.
  virtual absl::Status Batch(int /*device*/, absl::FunctionRef<absl::Status()> calls) {
    return calls();
  }

  // --- Streams

  virtual absl::StatusOr<StreamHandle> CreateStream(int device, std::string_view name) = 0;
  // Returns at once. Work that is queued still runs.
  virtual absl::Status DestroyStream(StreamHandle stream) = 0;
  // Also takes streams that others created, and fails if one is not on the device it claims.
  virtual absl::StatusOr<StreamInfo> DescribeStream(StreamHandle stream) = 0;

  // --- Events

  virtual absl::StatusOr<EventHandle> CreateEvent(int device) = 0;
  // Waits on it that are already queued are not affected.
  virtual absl::Status DestroyEvent(EventHandle event) = 0;
  // Overwrites any earlier record. REQUIRES: both are on one device.
  virtual absl::Status RecordEvent(EventHandle event, StreamHandle stream) = 0;
  // Whether the work before the last record is complete. True for an event never recorded.
  virtual absl::StatusOr<bool> QueryEvent(EventHandle event) = 0;
  // Later work on `stream` follows the event as it is recorded now. It may be on another device.
  virtual absl::Status WaitEvent(StreamHandle stream, EventHandle event) = 0;
  // Makes later work on `to` follow the work on `from` so far. Unlike those calls it is allowed
  // while a graph is captured, so `via` may not be queried until it has been recorded again.
  virtual absl::Status Link(StreamHandle from, EventHandle via, StreamHandle to) {
    const absl::Status recorded = RecordEvent(via, from);
    return recorded.ok() ? WaitEvent(to, via) : recorded;
  }

  // An event that also notes the time at which its stream reaches it. It costs more than a plain
  // one, and is recorded, queried and destroyed in the same way. A backend need not have them.
  virtual absl::StatusOr<EventHandle> CreateTimedEvent(int /*device*/) {
    return absl::UnimplementedError("this backend has no timed events");
  }
  // REQUIRES: both are timed events of one device, recorded and complete.
  virtual absl::StatusOr<absl::Duration> ElapsedTime(EventHandle /*from*/, EventHandle /*to*/) {
    return absl::UnimplementedError("this backend has no timed events");
  }

  // --- Memory. Running out is kResourceExhausted. Whatever gives memory back REQUIRES that all
  // work on it is complete, and may be slow.

  // Plain device memory, aligned to 256 bytes. REQUIRES: size > 0.
  virtual absl::StatusOr<std::byte*> Allocate(int device, Bytes size) = 0;
  virtual absl::Status Free(int device, std::byte* address, Bytes size) = 0;

  // An address range with no memory behind it. In these four calls, addresses and sizes are whole
  // granules; any such part of a range can be mapped or unmapped on its own.
  virtual absl::StatusOr<std::byte*> Reserve(int device, Bytes size) = 0;
  // REQUIRES: nothing in the range is mapped.
  virtual absl::Status Unreserve(int device, std::byte* address, Bytes size) = 0;
  virtual absl::Status Map(int device, std::byte* address, Bytes size) = 0;
  virtual absl::Status Unmap(int device, std::byte* address, Bytes size) = 0;

  // Lets kernels on `device` use all present and future memory of `owner`. Copies need no such
  // call. kFailedPrecondition if the hardware cannot.
  virtual absl::Status EnablePeerAccess(int device, int owner) = 0;

  // Locks whole pages of the caller's host memory, for every device. Ranges may not overlap.
  virtual absl::Status Pin(std::byte* address, Bytes size) = 0;
  virtual absl::Status Unpin(std::byte* address, Bytes size) = 0;

  // --- Work

  // Copies between any two places: host memory or any device's. REQUIRES: they do not overlap.
  // With pageable host memory it may block the caller.
  virtual absl::Status Copy(StreamHandle stream, void* to, const void* from, Bytes size) = 0;
  // REQUIRES: `to` is device memory.
  virtual absl::Status Fill(StreamHandle stream, void* to, std::byte value, Bytes size) = 0;
  // Runs `function` on some other thread, and holds the stream until it returns. After a device
  // failure it may never run.
  virtual absl::Status RunOnHost(StreamHandle stream, absl::AnyInvocable<void() &&> function) = 0;
  // Does the slow part of a kernel's first launch, which may wait for the whole device, up front.
  virtual absl::Status LoadKernel(int device, const Kernel& kernel) = 0;
  virtual absl::Status Launch(StreamHandle stream, const Kernel& kernel, Grid grid,
                              std::span<const std::byte> parameters) = 0;

  // --- Observation

  // Whether Annotate() or Notify() does anything. It never changes, so callers ask once.
  virtual bool wants_annotations() const { return false; }
  virtual void Annotate(const Annotation& /*annotation*/) {}
  // Called only if that is true.
  virtual void Notify(const Notice& /*notice*/) {}
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_BACKEND_H_
