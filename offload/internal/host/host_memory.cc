#include "tidegate/offload/internal/host/host_memory.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>

#include "tidegate/device/host/host_backend.h"

namespace tidegate::internal {
namespace {

// Reads a line such as "MemAvailable: 1024 kB".
std::optional<Bytes> ReadField(const char* path, std::string_view name) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (uint64_t kib = 0; word == name && file >> kib) return 1_KiB * kib;
  }
  return std::nullopt;
}

}  // namespace

Bytes AvailableHostMemory() {
  const Bytes limit = HostMemoryLimit();
  const Bytes held = ReadField("/proc/self/status", "RssAnon:").value_or(0_B) +
                     ReadField("/proc/self/status", "RssShmem:").value_or(0_B);
  return std::min(Excess(limit, held), ReadField("/proc/meminfo", "MemAvailable:").value_or(limit));
}

Bytes WithinHostMemory(Bytes limit) {
  return limit <= HostMemoryLimit() ? limit : AvailableHostMemory() / 4 * 3;
}

}  // namespace tidegate::internal
