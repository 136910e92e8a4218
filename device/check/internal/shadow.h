// The checker's shadow memory. For every byte it holds the owner, the last write, and the reads
// since.
//
// Adjacent bytes with the same history share one cell. Completed work is swept out whenever the
// number of cells has doubled. Not thread-safe.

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
  // Notes that the range is reserved but unmapped. Any use of it is an error until Forget().
  void MarkUnmapped(const Annotation& annotation);

  size_t size() const { return cells_.size(); }

 private:
  struct Entry {
    // Its stream's name is left unset, and looked up only for a report.
    Race::Access access;
    Moment moment;
    absl::InlinedVector<Actor, 1> reported_to;
  };
  using EntryPointer = std::shared_ptr<Entry>;

  struct Cell {
    uintptr_t end = 0;
    // The allocation, or the free or unmapping that followed it. Null for unknown memory.
    EntryPointer owner;
    // The last write, the reads since, and any access that raced with them. They are kept after a
    // free, so that the next owner is checked against them.
    absl::InlinedVector<EntryPointer, 2> uses;
    // How many borrowed ranges cover the cell.
    uint32_t borrows = 0;
  };
  using Cells = std::map<uintptr_t, Cell>;
  using Range = std::ranges::subrange<Cells::iterator>;

  // Splits and adds cells until they cover exactly the annotation's bytes, and returns those cells.
  Range Carve(const Annotation& annotation);
  // Makes `at` a boundary, and returns the first cell from there on.
  Cells::iterator Split(uintptr_t at);
  // Returns the cells that overlap the annotation's bytes, without changing any.
  Range Overlapping(const Annotation& annotation);
  // Joins neighbours that have the same history, and drops cells that have none.
  void Coalesce(Range range);
  void SweepIfDue();

  static EntryPointer NewEntry(const Annotation& annotation, Moment moment, const Cell& first);
  void CheckOwner(const Cell& cell, const Annotation& annotation, Actor actor,
                  std::optional<Race>& race) const;
  void CheckUses(const Cell& cell, const Annotation& annotation, Actor actor,
                 std::optional<Race>& race) const;
  void Report(Race::Kind kind, Entry& earlier, const Cell& cell, const Annotation& annotation,
              Actor actor, std::optional<Race>& race) const;

  // A table smaller than this is not worth sweeping.
  static constexpr size_t kMinSweepSize = 1024;

  Order& order_;
  Cells cells_;
  size_t sweep_at_ = kMinSweepSize;
};

}  // namespace tidegate::internal::check

#endif  // TIDEGATE_DEVICE_CHECK_INTERNAL_SHADOW_H_
