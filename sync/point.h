// A point names the work that was submitted to one stream up to some moment.
//
// A point is an eight-byte value that any thread may copy. It owns nothing and never expires: a
// point of a stream that is long gone is simply complete. It has meaning only to the SyncManager
// that issued it.

#ifndef TIDEGATE_SYNC_POINT_H_
#define TIDEGATE_SYNC_POINT_H_

#include <compare>
#include <cstdint>

namespace tidegate {

// The slot of a stream or host timeline. A later stream may get the same slot.
enum class StreamId : uint16_t {};

// Numbers the batches of a stream's work: each recorded event closes one epoch and opens the next.
// Epochs count from 1, and go on counting when a slot is reused.
enum class Epoch : uint64_t {};

class Point {
 public:
  // Names no work, and so is always complete.
  constexpr Point() = default;
  constexpr Point(StreamId stream, Epoch epoch)
      : bits_(static_cast<uint64_t>(stream) << kEpochBits | static_cast<uint64_t>(epoch)) {}

  constexpr StreamId stream() const { return static_cast<StreamId>(bits_ >> kEpochBits); }
  constexpr Epoch epoch() const { return Epoch{bits_ & ((uint64_t{1} << kEpochBits) - 1)}; }

  // Points are ordered by stream, then by epoch. "Less" means "earlier" only for two points of one
  // stream.
  friend constexpr std::strong_ordering operator<=>(Point, Point) = default;

 private:
  static constexpr int kEpochBits = 48;

  uint64_t bits_ = 0;
};

}  // namespace tidegate

#endif  // TIDEGATE_SYNC_POINT_H_
