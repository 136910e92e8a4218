#include "tidegate/device/check/internal/shadow.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>

namespace tidegate::internal::check {
namespace {

using What = Annotation::What;

uintptr_t Begin(const Annotation& annotation) {
  return reinterpret_cast<uintptr_t>(annotation.address);
}

// The end of a range that would overflow is clamped to the last address.
uintptr_t End(const Annotation& annotation) {
  return Begin(annotation) + std::min<uintptr_t>(annotation.size.count(), ~Begin(annotation));
}

Race::Access ToAccess(const Annotation& annotation, const Race::Access* owner) {
  const bool inherit =
      annotation.label.empty() && owner != nullptr && annotation.what != What::kAllocate;
  return {.what = annotation.what,
          .label = inherit ? owner->label : std::string(annotation.label),
          .address = annotation.address,
          .size = annotation.size,
          .where = annotation.where};
}

template <typename Vector, typename Predicate>
void EraseIf(Vector& vector, Predicate predicate) {
  vector.erase(std::remove_if(vector.begin(), vector.end(), predicate), vector.end());
}

}  // namespace

std::optional<Race> Shadow::Apply(const Annotation& annotation, Actor actor) {
  SweepIfDue();
  const Range range = Carve(annotation);
  if (range.empty()) return std::nullopt;
  const What what = annotation.what;
  // A host access is complete at once, so nothing later can race with it and it needs no entry.
  EntryPointer entry;
  if (what == What::kAllocate || what == What::kFree) {
    entry = NewEntry(annotation, Moment(), range.front().second);
  } else if (actor != kHost) {
    entry = NewEntry(annotation, order_.Tick(actor), range.front().second);
  }

  std::optional<Race> race;
  for (auto& [begin, cell] : range) {
    switch (what) {
      case What::kAllocate:
        // The previous owner's uses are kept, because every stream that the new owner uses must be
        // ordered after them too.
        CheckUses(cell, annotation, actor, race);
        cell.owner = entry;
        break;
      case What::kFree:
        cell.owner = entry;
        break;
      case What::kBorrow:
        ++cell.borrows;
        break;
      case What::kRelease:
        // The check waits if the bytes are still borrowed elsewhere, or belong to a live
        // allocation.
        if (cell.borrows > 0) {
          --cell.borrows;
          if (cell.borrows > 0 || cell.owner != nullptr) break;
        }
        CheckUses(cell, annotation, kHost, race);
        cell = {.end = cell.end};
        break;
      case What::kRead:
      case What::kWrite:
        CheckOwner(cell, annotation, actor, race);
        CheckUses(cell, annotation, actor, race);
        // An earlier use can be dropped if this access is ordered after it and conflicts with all
        // that it does: whatever would race with that use then races with this one.
        EraseIf(cell.uses, [&](const EntryPointer& use) {
          const bool covered = what == What::kWrite || use->access.what == What::kRead;
          return covered ? order_.Precedes(use->moment, actor) : order_.IsComplete(use->moment);
        });
        if (entry != nullptr) cell.uses.push_back(entry);
        break;
    }
  }
  Coalesce(range);
  return race;
}

std::optional<Race> Shadow::CheckAlive(const Annotation& annotation, Actor actor) {
  std::optional<Race> race;
  for (const auto& [begin, cell] : Overlapping(annotation)) {
    CheckOwner(cell, annotation, actor, race);
  }
  return race;
}

std::optional<Race> Shadow::CheckComplete(const Annotation& annotation) {
  std::optional<Race> race;
  for (const auto& [begin, cell] : Overlapping(annotation)) {
    CheckUses(cell, annotation, kHost, race);
  }
  return race;
}

void Shadow::Forget(const Annotation& annotation) {
  const auto first = Split(Begin(annotation));
  cells_.erase(first, Split(End(annotation)));
}

void Shadow::MarkUnmapped(const Annotation& annotation) {
  Forget(annotation);
  SweepIfDue();
  Cell cell = {.end = End(annotation)};
  cell.owner = NewEntry(annotation, Moment(), cell);
  cells_.emplace(Begin(annotation), std::move(cell));
}

Shadow::Cells::iterator Shadow::Split(uintptr_t at) {
  const auto next = cells_.lower_bound(at);
  if (next == cells_.begin()) return next;
  Cell& before = std::prev(next)->second;
  if (before.end <= at) return next;
  const auto rest = cells_.emplace_hint(next, at, before);
  before.end = at;
  return rest;
}

Shadow::Range Shadow::Carve(const Annotation& annotation) {
  const uintptr_t begin = Begin(annotation);
  const uintptr_t end = End(annotation);
  Split(end);
  auto first = Split(begin);
  auto cell = first;
  for (uintptr_t at = begin; at < end; at = cell++->second.end) {
    if (cell != cells_.end() && cell->first == at) continue;
    const uintptr_t gap_end = cell == cells_.end() ? end : std::min(end, cell->first);
    cell = cells_.emplace_hint(cell, at, Cell{.end = gap_end});
    if (at == begin) first = cell;
  }
  return {first, cell};
}

Shadow::Range Shadow::Overlapping(const Annotation& annotation) {
  auto first = cells_.lower_bound(Begin(annotation));
  if (first != cells_.begin() && std::prev(first)->second.end > Begin(annotation)) --first;
  return {first, cells_.lower_bound(End(annotation))};
}

void Shadow::Coalesce(Range range) {
  auto kept = range.end();
  for (auto it = range.begin(); it != range.end();) {
    const Cell& cell = it->second;
    const auto continues = [&](const Cell& before) {
      return before.end == it->first && before.owner == cell.owner && before.uses == cell.uses &&
             before.borrows == cell.borrows;
    };
    if (cell.owner == nullptr && cell.uses.empty() && cell.borrows == 0) {
      it = cells_.erase(it);
    } else if (kept != range.end() && continues(kept->second)) {
      kept->second.end = cell.end;
      it = cells_.erase(it);
    } else {
      kept = it++;
    }
  }
}

void Shadow::SweepIfDue() {
  if (cells_.size() < sweep_at_) return;
  for (auto& [begin, cell] : cells_) {
    EraseIf(cell.uses, [this](const EntryPointer& use) { return order_.IsComplete(use->moment); });
  }
  Coalesce({cells_.begin(), cells_.end()});
  sweep_at_ = std::max(kMinSweepSize, 2 * cells_.size());
}

Shadow::EntryPointer Shadow::NewEntry(const Annotation& annotation, Moment moment,
                                      const Cell& first) {
  return std::make_shared<Entry>(
      Entry{ToAccess(annotation, first.owner ? &first.owner->access : nullptr), moment});
}

void Shadow::CheckOwner(const Cell& cell, const Annotation& annotation, Actor actor,
                        std::optional<Race>& race) const {
  if (cell.owner != nullptr && cell.owner->access.what != What::kAllocate) {
    Report(Race::Kind::kUseAfterFree, *cell.owner, cell, annotation, actor, race);
  }
}

void Shadow::CheckUses(const Cell& cell, const Annotation& annotation, Actor actor,
                       std::optional<Race>& race) const {
  for (const EntryPointer& use : std::views::reverse(cell.uses)) {
    if (annotation.what == What::kRead && use->access.what == What::kRead) continue;
    if (order_.Precedes(use->moment, actor)) continue;
    Report(actor == kHost ? Race::Kind::kBeforeCompletion : Race::Kind::kUnordered, *use, cell,
           annotation, actor, race);
  }
}

void Shadow::Report(Race::Kind kind, Entry& earlier, const Cell& cell, const Annotation& annotation,
                    Actor actor, std::optional<Race>& race) const {
  // Each pair is reported once, though a view announces its use twice and a copy may span many
  // cells.
  if (std::ranges::count(earlier.reported_to, actor) > 0) return;
  earlier.reported_to.push_back(actor);
  if (race) return;
  race = {kind, earlier.access, ToAccess(annotation, cell.owner ? &cell.owner->access : nullptr)};
  if (earlier.moment.actor != kHost) race->earlier.stream = order_.Name(earlier.moment.actor);
  if (actor != kHost) race->later.stream = order_.Name(actor);
}

}  // namespace tidegate::internal::check
