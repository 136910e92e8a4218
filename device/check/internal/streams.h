// Which actor a stream's handle stands for.
//
// An own stream is known from its creation to its destruction. Someone else's is known by its id,
// because its handle may be an alias or be reused, and is forgotten when idle, because its end is
// never seen. Not thread-safe.

#ifndef TIDEGATE_DEVICE_CHECK_INTERNAL_STREAMS_H_
#define TIDEGATE_DEVICE_CHECK_INTERNAL_STREAMS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "tidegate/device/backend.h"
#include "tidegate/device/check/internal/order.h"

namespace tidegate::internal::check {

class StreamTable {
 public:
  // Stays good while the caller's lock is dropped, during which an idle stream may be forgotten.
  struct Name {
    // The actor of an own stream, or the id of another's.
    uint64_t number = 0;
    bool own = false;
  };

  explicit StreamTable(Order& order) : order_(order) {}

  void AddOwn(StreamHandle stream, std::string_view name);
  // REQUIRES: `actor` was found before the stream was destroyed; its handle may be in use again.
  void RemoveOwn(StreamHandle stream, Actor actor);
  std::optional<Actor> FindOwn(StreamHandle stream) const;

  // Unset if only the backend can tell, whose answer goes to Identify().
  std::optional<Name> Find(StreamHandle stream) const;
  Name Identify(StreamHandle stream, const StreamInfo& info);
  Actor ActorOf(Name name);

  // The handles of others' streams; Order counts the streams themselves.
  size_t size() const { return foreign_ids_.size(); }

 private:
  using Key = std::pair<void*, int>;
  static Key KeyOf(StreamHandle stream) { return {stream.native, stream.device}; }

  void SweepIfDue();

  static constexpr size_t kHarmlessStreams = 64;

  Order& order_;
  absl::flat_hash_map<Key, Actor> own_;
  absl::flat_hash_map<Key, uint64_t> foreign_ids_;
  absl::flat_hash_map<uint64_t, Actor> foreign_actors_;
  size_t sweep_at_ = kHarmlessStreams;
};

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_STREAMS_H_
