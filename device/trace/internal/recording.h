// The records behind a tracer, within a limit on their memory.
//
// Once that is reached, and after a fork or during exit, it takes no more: what would have given
// an id or an entry gives nothing. It calls no backend. Thread-safe.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/device/annotation.h"
#include "tidegate/device/trace/internal/history.h"
#include "tidegate/device/trace/internal/memory_log.h"

namespace tidegate::internal::trace {

// A handle, with the backend that gave it its meaning.
template <typename Handle>
struct Owned {
  const void* backend = nullptr;
  Handle handle;

  friend bool operator==(const Owned&, const Owned&) = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const Owned& key) {
    return Hash::combine(std::move(hash), key.backend, key.handle.native, key.handle.device);
  }
};
using StreamKey = Owned<StreamHandle>;
using EventKey = Owned<EventHandle>;

// A span, whose times a stream fills in without a lock. It lives as long as its recording.
struct Entry {
  Entry(SpanId index, const Span& fixed) : id(index), span(fixed) {}

  const SpanId id;
  Span span;  // Its label never changes. The rest is guarded by the recording's lock.
  std::atomic<Nanoseconds> begin = kNotYet;
  std::atomic<Nanoseconds> end = kNotYet;
  std::atomic<bool> untimed = false;
  // The backend refused the work.
  std::atomic<bool> cancelled = false;
  uint64_t nvtx_range = 0;
};

class Recording {
 public:
  static std::shared_ptr<Recording> Create(Bytes limit);
  explicit Recording(Bytes limit);

  // Takes no lock.
  Nanoseconds Now() const;

  void NameStream(StreamKey stream, std::string_view name);
  void ForgetStream(StreamKey stream);

  // The label gets that of the block at `to`, or else at `from`, and the device's before the
  // host's.
  Entry* AddWork(StreamKey stream, Span::Kind kind, std::string_view label, Bytes size = {},
                 const void* to = nullptr, const void* from = nullptr);
  // Null for an event whose last record is unknown.
  Entry* AddWait(StreamKey stream, EventKey event);
  // `record` may be null.
  void SetRecord(EventKey event, const Entry* record);

  // A span whose end has an address and a size moved those bytes. One whose end has the address
  // alone waited for that.
  Entry* Open(const void* backend, const Notice& notice);
  Entry* Close(const void* backend, const Notice& notice);

  // It fills in the time and the stream, and copies the label.
  void AddMemory(MemoryEvent event, std::optional<StreamKey> stream = std::nullopt);

  absl::StatusOr<History> Read() const;

 private:
  // Unlocked if nothing more is to be recorded.
  std::unique_lock<std::mutex> LockToAdd();
  // These REQUIRE mu_.
  std::string_view Keep(std::string_view text);
  TrackId TrackOf(StreamKey stream);
  TrackId TrackOfThisThread();
  TrackId NewTrack(std::string_view name, std::optional<int> device);
  Entry* Add(const Span& span);

  const ProcessStamp process_;
  const Bytes limit_;
  const absl::Duration origin_;
  const absl::Duration clock_at_origin_;

  mutable std::mutex mu_;
  // All guarded by mu_.
  std::optional<absl::Duration> stopped_;
  std::unordered_set<std::string> texts_;
  Bytes text_size_;
  std::vector<Track> tracks_;
  absl::flat_hash_map<StreamKey, TrackId> streams_;
  absl::flat_hash_map<int64_t, TrackId> threads_;
  std::deque<Entry> entries_;
  absl::flat_hash_map<EventKey, SpanId> records_;
  // The labelled spans that have not ended, oldest first.
  absl::flat_hash_map<std::string_view, std::vector<Entry*>> open_;
  absl::flat_hash_map<const void*, SpanId> last_move_at_;
  MemoryLog memory_;
};

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_
