// What a tracer has recorded up to some moment. These are plain values, whose string views point
// into the recording.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_HISTORY_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_HISTORY_H_

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/trace/internal/memory_event.h"

namespace tidegate::internal::trace {

// A time, counted from the start of the recording.
using Nanoseconds = int64_t;
constexpr Nanoseconds kNotYet = -1;

// Indexes into History::tracks and History::spans.
using TrackId = uint32_t;
using SpanId = uint32_t;

struct Track {
  std::string_view name;
  // The stream's device. Unset if the track is a thread of the host.
  std::optional<int> device;
};

struct Span {
  // A kRecord span is an event's record. It takes no time, and matters only as the cause of a wait.
  enum class Kind : uint8_t { kLabel, kCopy, kFill, kKernel, kFunction, kRecord, kWait };

  Kind kind = Kind::kLabel;
  // Whether the stream refused host functions, so that the times say when the work was submitted.
  bool untimed = false;
  TrackId track = 0;
  // For a wait, the span whose end it waited for.
  std::optional<SpanId> cause;
  std::string_view label;
  Bytes size;
  Nanoseconds begin = kNotYet;
  Nanoseconds end = kNotYet;
};

struct History {
  // When the recording began, since the Unix epoch.
  absl::Duration origin;
  Nanoseconds now = 0;
  // How long after `origin` the memory limit stopped the recording, if it did.
  std::optional<absl::Duration> stopped;
  std::vector<Track> tracks;
  std::vector<Span> spans;
  std::vector<MemoryEvent> memory;
};

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_HISTORY_H_
