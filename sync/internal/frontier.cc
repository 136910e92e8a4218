#include "tidegate/sync/internal/frontier.h"

#include <bit>

namespace tidegate::internal {

Frontier::Frontier() {
  constexpr size_t kFirstSize = 8;
  row_ = rows_.emplace_back(std::make_unique<Row>(kFirstSize)).get();
}

void Frontier::Merge(Point point) {
  std::atomic<Epoch>& entry = Entry(point.stream());
  const Epoch followed = entry.load(std::memory_order_relaxed);
  if (point.epoch() <= followed) return;
  if (followed == Epoch{0}) followed_.push_back(point.stream());
  entry.store(point.epoch(), std::memory_order_release);
}

Snapshot Frontier::TakeSnapshot(absl::FunctionRef<bool(Point)> is_complete) {
  Snapshot snapshot;
  std::erase_if(followed_, [&](StreamId stream) {
    const Point point(stream, Get(stream));
    const bool complete = is_complete(point);
    if (complete) {
      Entry(stream).store(Epoch{0}, std::memory_order_release);
    } else {
      snapshot.push_back(point);
    }
    return complete;
  });
  return snapshot;
}

void Frontier::Clear() {
  TakeSnapshot([](Point) { return true; });
}

std::atomic<Epoch>& Frontier::Entry(StreamId stream) {
  const auto slot = static_cast<size_t>(stream);
  if (slot >= rows_.back()->size()) {
    auto wider = std::make_unique<Row>(std::bit_ceil(slot + 1));
    for (const StreamId followed : followed_) {
      (*wider)[static_cast<size_t>(followed)].store(Get(followed), std::memory_order_relaxed);
    }
    row_.store(rows_.emplace_back(std::move(wider)).get(), std::memory_order_release);
  }
  return (*rows_.back())[slot];
}

}  // namespace tidegate::internal
