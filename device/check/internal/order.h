// Which accesses happen before which: vector clocks, built from records, waits and queries.
//
// A stream's clock ticks once for each access. A successful query counts for every thread, since
// the checker cannot see how threads tell each other of it. Not thread-safe.

#ifndef TIDEGATE_DEVICE_CHECK_INTERNAL_ORDER_H_
#define TIDEGATE_DEVICE_CHECK_INTERNAL_ORDER_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"

namespace tidegate::internal::check {

// Identifies whoever makes an access: a stream, or the host. Numbers are never reused.
using Actor = uint64_t;
inline constexpr Actor kHost = 0;

// One tick of one actor's clock.
struct Moment {
  Actor actor = kHost;
  uint64_t tick = 0;
};

// A set of moments, with at most one for each actor.
using VectorClock = absl::InlinedVector<Moment, 4>;

class Order {
 public:
  Actor Add(std::string name);
  // Notes that the stream takes no more work. It is forgotten once its work is complete.
  void End(Actor actor);
  // Whether forgetting the stream would lose nothing.
  bool IsIdle(Actor actor) const;

  // Returns the moment of a new access. An access by the host is complete at once.
  Moment Tick(Actor actor);
  // The unfinished work that an event recorded on the stream now would cover.
  VectorClock Capture(Actor actor) const;
  // Notes that the stream waits for the work in `clock`.
  void Follow(Actor actor, const VectorClock& clock);
  // Notes that the host has seen the work in `clock` complete.
  void Complete(const VectorClock& clock);

  bool IsComplete(Moment moment) const;
  // Whether the moment happens before everything that `actor` does from now on.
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
