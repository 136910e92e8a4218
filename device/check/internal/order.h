// Which accesses happen before which: vector clocks, built from records, waits and queries.
//
// A stream's clock ticks once for each access. A successful query counts for every thread, since
// how threads tell each other is out of sight. Not thread-safe.

#ifndef TIDEGATE_DEVICE_CHECK_INTERNAL_ORDER_H_
#define TIDEGATE_DEVICE_CHECK_INTERNAL_ORDER_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"

namespace tidegate::internal::check {

// A stream, or the host. Never reused.
using Actor = uint64_t;
inline constexpr Actor kHost = 0;

struct Moment {
  Actor actor = kHost;
  uint64_t tick = 0;
};

// At most one moment for each actor.
using VectorClock = absl::InlinedVector<Moment, 4>;

class Order {
 public:
  Actor Add(std::string name);
  // The stream takes no more work, and is forgotten once what it has is complete.
  void End(Actor actor);
  // Whether forgetting the stream would lose nothing.
  bool IsIdle(Actor actor) const;

  // The moment of a new access. One by the host is complete at once.
  Moment Tick(Actor actor);
  // All that a record on the stream would follow.
  VectorClock Capture(Actor actor) const;
  void Follow(Actor actor, const VectorClock& clock);
  void Complete(const VectorClock& clock);

  bool IsComplete(Moment moment) const;
  // Whether all that `actor` does from now on follows the moment.
  bool Precedes(Moment moment, Actor actor) const;

  std::string Name(Actor actor) const;
  size_t size() const { return streams_.size(); }

 private:
  struct Stream {
    std::string name;
    uint64_t ticks = 0;
    uint64_t complete = 0;
    bool ended = false;
    VectorClock follows;
  };
  using Streams = absl::flat_hash_map<Actor, Stream>;

  void ForgetIfOver(Streams::iterator stream);

  Streams streams_;
  Actor last_ = kHost;
};

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_ORDER_H_
