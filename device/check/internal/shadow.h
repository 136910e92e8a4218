// What is known of every byte: who owns it, its last write, and the reads since.
//
// Bytes with the same history share one entry. Work that is complete is swept out whenever the
// entries have doubled. Not thread-safe.

#ifndef TIDEGATE_DEVICE_CHECK_INTERNAL_SHADOW_H_
#define TIDEGATE_DEVICE_CHECK_INTERNAL_SHADOW_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <ranges>

#include "absl/container/inlined_vector.h"
#include "tidegate/device/annotation.h"
#include "tidegate/device/check/internal/order.h"
#include "tidegate/device/check/race.h"

namespace tidegate::internal::check {

class Shadow {
 public:
  explicit Shadow(Order& order) : order_(order) {}

  // Each call that can find a race returns the first, without its remedy and message. An access is
  // reported once for each actor that races with it. REQUIRES: the range is not empty.

  // Checks what `actor` does against the history, and adds it. `annotation.stream` is not used.
  std::optional<Race> Apply(const Annotation& annotation, Actor actor);
  // Checks only that the bytes are neither freed nor unmapped.
  std::optional<Race> CheckAlive(const Annotation& annotation, Actor actor);
  // Checks only that all work on the bytes is complete.
  std::optional<Race> CheckComplete(const Annotation& annotation);

  // Drops all history, since the addresses may come back as any other memory.
  void Forget(const Annotation& annotation);
  // The addresses stay reserved, so any use of them is an error until they are forgotten.
  void MarkUnmapped(const Annotation& annotation);

  size_t size() const { return cells_.size(); }

 private:
  struct Entry {
    // Without its stream's name, which is looked up for a report.
    Race::Access access;
    Moment moment;
    absl::InlinedVector<Actor, 1> reported_to;
  };
  using EntryPointer = std::shared_ptr<Entry>;

  struct Cell {
    uintptr_t end = 0;
    // The allocation, or the free or unmapping that followed it. Null for unknown memory.
    EntryPointer owner;
    // The last write and the reads since, and whatever raced with them. They outlast their owner.
    absl::InlinedVector<EntryPointer, 2> uses;
    uint32_t loans = 0;
  };
  using Cells = std::map<uintptr_t, Cell>;
  using Range = std::ranges::subrange<Cells::iterator>;

  // Makes the annotation's bytes a whole number of cells, with no gaps.
  Range Carve(const Annotation& annotation);
  // Makes `at` a boundary, and returns the first cell from there on.
  Cells::iterator Split(uintptr_t at);
  // The cells that overlap the bytes, as they are.
  Range Overlapping(const Annotation& annotation);
  // Joins neighbours that have the same history, and drops cells that have none.
  void Tidy(Range range);
  void SweepIfDue();

  static EntryPointer NewEntry(const Annotation& annotation, Moment moment, const Cell& first);
  void CheckOwner(const Cell& cell, const Annotation& annotation, Actor actor,
                  std::optional<Race>& race) const;
  void CheckUses(const Cell& cell, const Annotation& annotation, Actor actor,
                 std::optional<Race>& race) const;
  void Report(Race::Kind kind, Entry& earlier, const Cell& cell, const Annotation& annotation,
              Actor actor, std::optional<Race>& race) const;

  static constexpr size_t kHarmlessCells = 1024;

  Order& order_;
  Cells cells_;
  size_t sweep_at_ = kHarmlessCells;
};

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_SHADOW_H_
