// The settings of a simulated backend.

#ifndef TIDEGATE_DEVICE_SIM_OPTIONS_H_
#define TIDEGATE_DEVICE_SIM_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tidegate/base/bytes.h"

namespace tidegate {

// When the simulator runs queued work. Under every schedule, an event completes after it has been
// queried a few times.
enum class SimSchedule : uint8_t {
  // Work runs as soon as it is submitted.
  kPrompt,
  // Each stream runs at its own random pace.
  kUneven,
  // Most streams run their work at once. The others are starved, and behave as in kLastMoment.
  kStarving,
  // Work runs only when repeated queries force an event to complete, and then only the work that
  // the event needs.
  kLastMoment,
};

// The value of simulated device memory before it is written, and after it is freed.
inline constexpr std::byte kSimPoison{0xDB};

struct SimOptions {
  uint64_t seed = 0;
  // If unset, the seed chooses a schedule.
  std::optional<SimSchedule> schedule;
  // The number of devices, from 1 to 1024.
  int devices = 1;
  // The unit of mapping: a power of two, from 256 bytes to 1 GiB.
  Bytes granule = 4_KiB;
  // The most memory that each device may have allocated and mapped at once. Only that much RAM is
  // touched.
  Bytes memory = 256_MiB;
  // If false, the devices have only Allocate(), like a GPU without virtual memory management.
  bool can_map = true;
  // The value of DeviceInfo::host_accessible. The memory is RAM either way, so host functions may
  // touch it.
  bool host_accessible = false;
  // If true and the devices can map, they have extents, and Unmap() refuses to cut one.
  bool has_extents = false;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_SIM_OPTIONS_H_
