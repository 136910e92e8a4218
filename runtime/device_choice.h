// Turns a device's name into a backend. Each call opens a new backend. Thread-safe.

#ifndef TIDEGATE_RUNTIME_DEVICE_CHOICE_H_
#define TIDEGATE_RUNTIME_DEVICE_CHOICE_H_

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/backend.h"

namespace tidegate {

// A backend and one of its devices.
struct DeviceChoice {
  std::shared_ptr<Backend> backend;
  int device = 0;
  // Why "auto" chose the host; otherwise empty.
  std::string note;
};

// `name` is "host", "cuda", "cuda:N", or "auto" for cuda:0 if there is a GPU and else the host.
absl::StatusOr<DeviceChoice> ChooseDevice(std::string_view name,
                                          std::optional<Bytes> granule = std::nullopt);

}  // namespace tidegate

#endif  // TIDEGATE_RUNTIME_DEVICE_CHOICE_H_
