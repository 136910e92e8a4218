#include "tidegate/offload/units.h"

#include <algorithm>
#include <iterator>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/base/status.h"

namespace tidegate {
namespace {

struct Subtree {
  bool leaf = true;
  bool within_threshold = false;
  Bytes size;
  absl::flat_hash_set<StorageId> counted;
};

// Checks the outline, and finds for each module whether it is a leaf and whether its subtree fits
// the threshold. A tied storage counts once in a subtree.
absl::StatusOr<std::vector<Subtree>> Measure(std::span<const ModuleOutline> modules,
                                             std::span<const Bytes> storages,
                                             std::optional<Bytes> threshold) {
  std::vector<Subtree> subtrees(modules.size());
  for (size_t place = 0; place < modules.size(); ++place) {
    const ModuleOutline& module = modules[place];
    const auto refuse = [&](const auto&... cause) {
      return absl::InvalidArgumentError(
          absl::StrCat("module ", internal::Quote(module.name), cause...));
    };
    if (module.parent && *module.parent >= place) return refuse(" must come after its parent");
    if (module.parent) subtrees[*module.parent].leaf = false;
    subtrees[place].within_threshold = threshold.has_value();
    for (const auto* owned : {&module.parameters, &module.buffers}) {
      for (const StorageId id : *owned) {
        const auto number = static_cast<size_t>(id);
        if (number >= storages.size())
          return refuse(" names storage ", number, ", but there are ", storages.size());
        for (std::optional<size_t> up = place; up && threshold; up = modules[*up].parent) {
          Subtree& subtree = subtrees[*up];
          if (!subtree.within_threshold || !subtree.counted.insert(id).second) continue;
          // Comparing before adding cannot overflow.
          subtree.within_threshold = storages[number] <= *threshold - subtree.size;
          if (subtree.within_threshold) subtree.size += storages[number];
        }
      }
    }
  }
  return subtrees;
}

void RemoveRepeats(Unit& unit) {
  for (std::vector<StorageId>* ids : {&unit.writes, &unit.reads}) {
    std::ranges::sort(*ids);
    ids->erase(std::ranges::unique(*ids).begin(), ids->end());
  }
  std::erase_if(unit.reads,
                [&](StorageId id) { return std::ranges::binary_search(unit.writes, id); });
}

}  // namespace

absl::StatusOr<std::vector<FoundUnit>> FindUnits(std::span<const ModuleOutline> modules,
                                                 std::span<const Bytes> storages,
                                                 std::optional<Bytes> threshold) {
  TG_ASSIGN_OR_RETURN(const std::vector<Subtree> subtrees, Measure(modules, storages, threshold));
  std::vector<FoundUnit> units;
  std::vector<size_t> unit_of(modules.size());
  for (size_t place = 0; place < modules.size(); ++place) {
    const ModuleOutline& module = modules[place];
    if (module.parent && units[unit_of[*module.parent]].whole) {
      unit_of[place] = unit_of[*module.parent];
    } else {
      const Subtree& subtree = subtrees[place];
      unit_of[place] = units.size();
      units.push_back({.unit = {.name = module.name},
                       .whole = subtree.leaf || (subtree.within_threshold &&
                                                 module.entry_points == EntryPoints::kForward)});
    }
    FoundUnit& found = units[unit_of[place]];
    found.modules.push_back(place);
    std::ranges::copy(module.parameters, std::back_inserter(found.unit.reads));
    std::ranges::copy(module.buffers, std::back_inserter(found.unit.writes));
  }
  for (FoundUnit& found : units) RemoveRepeats(found.unit);
  std::erase_if(units, [](const FoundUnit& found) {
    return found.unit.reads.empty() && found.unit.writes.empty();
  });
  return units;
}

}  // namespace tidegate
