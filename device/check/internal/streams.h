// Maps stream handles to actors.
//
// A stream that was created through the checker (an own stream) is known from its creation to its
// destruction. An imported stream is known by its id, because its handle may be an alias or be
// reused. The checker never sees it destroyed, so it is forgotten when idle. Not thread-safe.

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
  // Identifies a stream even after the caller has dropped its lock. An Actor would not, because an
  // idle imported stream may be forgotten meanwhile.
  struct Name {
    // The actor of an own stream, or the id of an imported one.
    uint64_t number = 0;
    bool own = false;
  };

  explicit StreamTable(Order& order) : order_(order) {}

  void AddOwn(StreamHandle stream, std::string_view name);
  // REQUIRES: `actor` was found before the stream was destroyed; its handle may be in use again.
  void RemoveOwn(StreamHandle stream, Actor actor);
  std::optional<Actor> FindOwn(StreamHandle stream) const;

  // Returns nothing for a handle that is not known. The caller then asks the backend, and passes
  // the answer to Identify().
  std::optional<Name> Find(StreamHandle stream) const;
  Name Identify(StreamHandle stream, const StreamInfo& info);
  Actor ActorOf(Name name);

  // The number of imported handles. Order counts the streams themselves.
  size_t size() const { return foreign_ids_.size(); }

 private:
  using Key = std::pair<void*, int>;
  static Key KeyOf(StreamHandle stream) { return {stream.native, stream.device}; }

  void SweepIfDue();

  // A table smaller than this is not worth sweeping.
  static constexpr size_t kMinSweepSize = 64;

  Order& order_;
  absl::flat_hash_map<Key, Actor> own_;
  absl::flat_hash_map<Key, uint64_t> foreign_ids_;
  absl::flat_hash_map<uint64_t, Actor> foreign_actors_;
  size_t sweep_at_ = kMinSweepSize;
};

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_STREAMS_H_
