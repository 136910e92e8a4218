// Divides a tree of modules into units: the storages that are brought to the device together.
//
// It is a pure function over a plain outline, so that any framework's tree can be described to it.
// It takes time in proportion to the storages times the depth of the tree.

#ifndef TIDEGATE_OFFLOAD_UNITS_H_
#define TIDEGATE_OFFLOAD_UNITS_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/offload/plan.h"

namespace tidegate {

// How a module is called. A subtree can be one unit only if a single call uses all of it.
enum class EntryPoints : uint8_t {
  kForward,
  // The module is a container that is never called: its parent calls its children.
  kNone,
  // The module has an encode and a decode call, each of which uses only part of the subtree. It may
  // have a forward too.
  kEncodeAndDecode,
};

struct ModuleOutline {
  // The module's full name, which also names its unit.
  std::string name;
  // The index of the parent, which must come earlier in the list. Unset for a root.
  std::optional<size_t> parent;
  EntryPoints entry_points = EntryPoints::kForward;
  // The module's own storages, without its children's. Tied weights have the same id.
  std::vector<StorageId> parameters;
  std::vector<StorageId> buffers;
};

struct FoundUnit {
  // The unit reads parameters and writes buffers, and lists each storage once.
  Unit unit;
  // True if the unit covers its module's whole subtree. False if it has only that module's own
  // storages, because the children have their own units.
  bool whole = true;
  // The indices of the modules whose storages the unit has. The unit is named after the first.
  std::vector<size_t> modules;
};

// With no threshold, each leaf is a unit. With one, a subtree is a unit unless its storages exceed
// the threshold or its entry points are not kForward; then its children are considered. A leaf is
// never split, a module that is split gets a unit for its own storages, and no unit is empty.
// `storages` has the sizes by StorageId. Units come in the order of their modules.
absl::StatusOr<std::vector<FoundUnit>> FindUnits(std::span<const ModuleOutline> modules,
                                                 std::span<const Bytes> storages,
                                                 std::optional<Bytes> threshold = std::nullopt);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_UNITS_H_
