// Settings for tensors, and the events that a profiler gets for their transfers. Plain values.

#ifndef TIDEGATE_MEMORY_TENSOR_OPTIONS_H_
#define TIDEGATE_MEMORY_TENSOR_OPTIONS_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "tidegate/base/bytes.h"
#include "tidegate/sync/stream.h"

namespace tidegate {

struct TransferEvent {
  enum class Kind : uint8_t { kUpload, kFetch };
  enum class Phase : uint8_t { kStart, kEnd };

  Kind kind = Kind::kUpload;
  Phase phase = Phase::kStart;
  // Pairs a start with its end, among the transfers of the stream's device.
  uint64_t id = 0;
  Bytes size;
  Stream stream;
  // Valid during the call.
  std::string_view label;
  // At the end, why the transfer failed, if it did.
  absl::Status status;
};

struct TensorOptions {
  // How many constants a device keeps, at 256 bytes each. The least recently used goes first.
  size_t cached_constants = 256;
  // If set, it is told just before a copy is queued, and again when the copy is complete or has
  // failed. Any thread may call it, under the rules for SyncManager's callbacks.
  std::function<void(const TransferEvent&)> on_transfer;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_TENSOR_OPTIONS_H_
