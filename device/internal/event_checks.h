#ifndef TIDEGATE_DEVICE_INTERNAL_EVENT_CHECKS_H_
#define TIDEGATE_DEVICE_INTERNAL_EVENT_CHECKS_H_

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "tidegate/device/handles.h"

namespace tidegate::internal {

// Each device has its own clock, so no backend can time from one device's event to another's.
inline absl::Status CheckSameClock(EventHandle from, EventHandle to) {
  if (from.device == to.device) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "cannot time from an event of device %d to one of device %d", from.device, to.device));
}

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_INTERNAL_EVENT_CHECKS_H_
