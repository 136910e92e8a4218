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

// How a module is called. One call has to span a subtree for that to be one unit.
enum class EntryPoints : uint8_t {
  kForward,
  // A container, whose children are called from above.
  kNone,
  // Each of the two uses a part of the subtree, whether or not there is a forward too.
  kEncodeAndDecode,
};

struct ModuleOutline {
  // Its full name, which becomes its unit's.
  std::string name;
  // The place of an earlier module. Unset for a root.
  std::optional<size_t> parent;
  EntryPoints entry_points = EntryPoints::kForward;
  // Its own, not its children's. Tied weights have one number.
  std::vector<StorageId> parameters;
  std::vector<StorageId> buffers;
};

struct FoundUnit {
  // It reads parameters and writes buffers, and lists each storage once.
  Unit unit;
  // Whether it has its module's whole subtree, or only what the children's units left over.
  bool whole = true;
  // The places of the modules whose storages it has. The first is the one that it is named after.
  std::vector<size_t> modules;
};

// With no threshold, each leaf is a unit. With one, a subtree is a unit unless its storages exceed
// the threshold or its entry points are not kForward; then its children are considered. A leaf is
// never split, what is left over stays with its owner, and no unit is empty. `storages` has the
// sizes by StorageId. Units come in the order of their modules.
absl::StatusOr<std::vector<FoundUnit>> FindUnits(std::span<const ModuleOutline> modules,
                                                 std::span<const Bytes> storages,
                                                 std::optional<Bytes> threshold = std::nullopt);

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_UNITS_H_
