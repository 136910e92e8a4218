#include "tidegate/device/check/internal/order.h"

#include <algorithm>
#include <utility>

namespace tidegate::internal::check {

Actor Order::Add(std::string name) {
  streams_[++last_].name = std::move(name);
  return last_;
}

void Order::End(Actor actor) {
  const auto stream = streams_.find(actor);
  if (stream == streams_.end()) return;
  stream->second.ended = true;
  ForgetIfOver(stream);
}

void Order::ForgetIfOver(Streams::iterator stream) {
  if (stream->second.ended && stream->second.complete == stream->second.ticks) {
    streams_.erase(stream);
  }
}

bool Order::IsIdle(Actor actor) const { return Capture(actor).empty(); }

Moment Order::Tick(Actor actor) {
  const auto stream = streams_.find(actor);
  return stream == streams_.end() ? Moment() : Moment{actor, ++stream->second.ticks};
}

VectorClock Order::Capture(Actor actor) const {
  VectorClock clock;
  const auto found = streams_.find(actor);
  if (found == streams_.end()) return clock;
  const Stream& stream = found->second;
  if (stream.complete < stream.ticks) clock.push_back({actor, stream.ticks});
  for (const Moment moment : stream.follows) {
    if (!IsComplete(moment)) clock.push_back(moment);
  }
  return clock;
}

void Order::Follow(Actor actor, const VectorClock& clock) {
  const auto stream = streams_.find(actor);
  if (stream == streams_.end()) return;
  VectorClock& follows = stream->second.follows;
  for (const Moment moment : clock) {
    if (moment.actor == actor) continue;
    auto* const known = std::ranges::find(follows, moment.actor, &Moment::actor);
    if (known == follows.end()) {
      follows.push_back(moment);
    } else {
      known->tick = std::max(known->tick, moment.tick);
    }
  }
  const auto complete = std::ranges::remove_if(follows, [this](Moment m) { return IsComplete(m); });
  follows.erase(complete.begin(), complete.end());
}

void Order::Complete(const VectorClock& clock) {
  for (const Moment moment : clock) {
    const auto stream = streams_.find(moment.actor);
    if (stream == streams_.end()) continue;
    stream->second.complete = std::max(stream->second.complete, moment.tick);
    ForgetIfOver(stream);
  }
}

bool Order::IsComplete(Moment moment) const {
  const auto stream = streams_.find(moment.actor);
  return stream == streams_.end() || moment.tick <= stream->second.complete;
}

bool Order::Precedes(Moment moment, Actor actor) const {
  if (moment.actor == actor || IsComplete(moment)) return true;
  const auto stream = streams_.find(actor);
  return stream != streams_.end() && std::ranges::any_of(stream->second.follows, [&](Moment known) {
           return known.actor == moment.actor && known.tick >= moment.tick;
         });
}

std::string Order::Name(Actor actor) const {
  const auto stream = streams_.find(actor);
  return stream == streams_.end() ? "destroyed" : stream->second.name;
}

}  // namespace tidegate::internal::check
