#include "tidegate/device/host/internal/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace tidegate::internal {
namespace {

// Returns the lowest limit in `file` of the group and of each of its ancestors. A file that is
// missing or says "max" sets no limit. A container often sees its own group at the mount point
// itself, so that is read too.
Bytes LowestLimit(std::string_view mount, std::string_view group, std::string_view file) {
  Bytes lowest = Bytes::Unlimited();
  while (true) {
    std::ifstream in(absl::StrCat(mount, group, "/", file));
    if (uint64_t limit = 0; in >> limit) lowest = std::min(lowest, Bytes(limit));
    const size_t slash = group.rfind('/');
    if (slash == std::string_view::npos) return lowest;
    group = group.substr(0, slash);
  }
}

}  // namespace

Bytes CgroupMemoryLimit(std::string_view root) {
  const std::string mount = absl::StrCat(root, "/sys/fs/cgroup");
  Bytes lowest = Bytes::Unlimited();
  std::ifstream groups(absl::StrCat(root, "/proc/self/cgroup"));
  for (std::string line; std::getline(groups, line);) {
    // Each line is "number:controllers:group". Version 2 lists no controllers.
    const std::vector<std::string_view> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (fields[1].empty()) {
      lowest = std::min(lowest, LowestLimit(mount, fields[2], "memory.max"));
    } else if (absl::StrContains(fields[1], "memory")) {
      lowest = std::min(lowest, LowestLimit(mount + "/memory", fields[2], "memory.limit_in_bytes"));
    }
  }
  return lowest;
}

}  // namespace tidegate::internal
