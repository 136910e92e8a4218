// The records behind a tracer, within a limit on their memory.
//
// Recording stops at that limit, after a fork and during exit. Methods that return an entry then
// return null. This class never calls a backend. Thread-safe.

#ifndef TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_
#define TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/device/annotation.h"
#include "tidegate/device/trace/internal/history.h"
#include "tidegate/device/trace/internal/memory_log.h"

namespace tidegate::internal::trace {

// A handle together with its backend, since one tracer may watch several.
template <typename Handle>
struct BackendHandle {
  const void* backend = nullptr;
  Handle handle;

  friend bool operator==(const BackendHandle&, const BackendHandle&) = default;
  template <typename Hash>
  friend Hash AbslHashValue(Hash hash, const BackendHandle& key) {
    return Hash::combine(std::move(hash), key.backend, key.handle.native, key.handle.device);
  }
};
using StreamKey = BackendHandle<StreamHandle>;
using EventKey = BackendHandle<EventHandle>;

// A span being recorded. A stream fills in its times without a lock. It lives as long as its
// recording.
struct Entry {
  Entry(SpanId index, const Span& fixed) : id(index), span(fixed) {}

  const SpanId id;
  Span span;  // Its label never changes. The rest is guarded by the recording's lock.
  std::atomic<Nanoseconds> begin = kNotYet;
  std::atomic<Nanoseconds> end = kNotYet;
  std::atomic<bool> untimed = false;
  // Whether the backend refused the work, which is then left out of the history.
  std::atomic<bool> cancelled = false;
  uint64_t nvtx_range = 0;
};

class Recording {
 public:
  static std::shared_ptr<Recording> Create(Bytes limit);
  explicit Recording(Bytes limit);

  // The time since the recording began. It takes no lock.
  Nanoseconds Now() const;

  void NameStream(StreamKey stream, std::string_view name);
  void ForgetStream(StreamKey stream);

  // Adds a span for work on a stream. The label of the block at `to`, or else at `from`, is
  // appended to `label`; a device's block is preferred to a host block.
  Entry* AddWork(StreamKey stream, Span::Kind kind, std::string_view label, Bytes size = {},
                 const void* to = nullptr, const void* from = nullptr);
  // Adds a span for a stream's wait. Returns null if the event's latest record is unknown.
  Entry* AddWait(StreamKey stream, EventKey event);
  // Remembers the span of the event's latest record. A null `record` forgets the event.
  void SetRecord(EventKey event, const Entry* record);

  // These begin and end a labelled span; see Notice::What::kBegin.
  Entry* Open(const void* backend, const Notice& notice);
  Entry* Close(const void* backend, const Notice& notice);

  // Adds a memory event, filling in its time and stream and copying its label.
  void AddMemory(MemoryEvent event, std::optional<StreamKey> stream = std::nullopt);
  void Classify(const void* address, std::string_view kind);

  absl::StatusOr<History> Read() const;

 private:
  // Whether the records have reached their limit on memory. Nothing more is recorded after that.
  bool ReachedLimit() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Returns a copy of the text that lives as long as the recording. Equal texts share one copy.
  std::string_view Intern(std::string_view text) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  TrackId TrackOf(StreamKey stream) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  TrackId TrackOfThisThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  TrackId NewTrack(std::string_view name, std::optional<int> device)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Entry* Add(const Span& span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const ProcessStamp process_;
  const Bytes limit_;
  const absl::Duration origin_;
  const absl::Duration clock_at_origin_;

  mutable Mutex mu_;
  // How long after the recording began the limit was reached, if it was.
  std::optional<absl::Duration> stopped_ ABSL_GUARDED_BY(mu_);
  std::unordered_set<std::string> texts_ ABSL_GUARDED_BY(mu_);
  Bytes text_size_ ABSL_GUARDED_BY(mu_);
  std::vector<Track> tracks_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<StreamKey, TrackId> streams_ ABSL_GUARDED_BY(mu_);
  absl::flat_hash_map<int64_t, TrackId> threads_ ABSL_GUARDED_BY(mu_);
  std::deque<Entry> entries_ ABSL_GUARDED_BY(mu_);
  // The span that stands for each event's latest record.
  absl::flat_hash_map<EventKey, SpanId> records_ ABSL_GUARDED_BY(mu_);
  // The spans that have begun and not ended, by label and oldest first.
  absl::flat_hash_map<std::string_view, std::vector<Entry*>> open_ ABSL_GUARDED_BY(mu_);
  // The latest transfer that ended at each address, which a wait on that address points to.
  absl::flat_hash_map<const void*, SpanId> last_transfer_to_ ABSL_GUARDED_BY(mu_);
  MemoryLog memory_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal::trace

#endif  // TIDEGATE_DEVICE_TRACE_INTERNAL_RECORDING_H_
