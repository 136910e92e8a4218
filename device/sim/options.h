// The settings of a simulated backend.

#ifndef TIDEGATE_DEVICE_SIM_OPTIONS_H_
#define TIDEGATE_DEVICE_SIM_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tidegate/base/bytes.h"

namespace tidegate {

// When queued work runs. Under any of them, an event that is queried a few times completes.
enum class SimSchedule : uint8_t {
  // As soon as it is submitted.
  kPrompt,
  // Each stream at a pace of its own.
  kUneven,
  // At once on most streams, and on the starved ones only when a query can be put off no longer.
  kStarving,
  // Only when a query can be put off no longer, and then no more than that event needs.
  kLastMoment,
};

// What simulated device memory holds before it is written, and after it is given back.
inline constexpr std::byte kSimPoison{0xDB};

struct SimOptions {
  uint64_t seed = 0;
  // Unset lets the seed choose.
  std::optional<SimSchedule> schedule;
  // From 1 to 1024.
  int devices = 1;
  // A power of two, from 256 bytes to 1 GiB.
  Bytes granule = 4_KiB;
  // What each device may have allocated and mapped at one time. Only that much RAM is touched.
  Bytes memory = 256_MiB;
  // False acts as a device that has only Allocate().
  bool can_map = true;
  // What the devices report. Their memory is RAM either way, which host functions may touch.
  bool host_accessible = false;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_SIM_OPTIONS_H_
