// What the tensors of one device share: where their memory comes from, and how it is transferred.
// Thread-safe.

#ifndef TIDEGATE_MEMORY_INTERNAL_TENSOR_DEVICE_H_
#define TIDEGATE_MEMORY_INTERNAL_TENSOR_DEVICE_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/memory/copy.h"
#include "tidegate/memory/host_buffer.h"
#include "tidegate/memory/host_tensor.h"
#include "tidegate/memory/pool.h"
#include "tidegate/memory/tensor_options.h"

namespace tidegate::internal {

class TensorDevice {
 public:
  using Observer = std::function<void(const TransferEvent&)>;

  TensorDevice(std::shared_ptr<SyncManager> sync, Pool pool, PinnedArena arena,
               bool host_accessible, Observer observer);

  const std::shared_ptr<SyncManager>& sync() const { return sync_; }
  const Pool& pool() const { return pool_; }

  // Refuses a stream that cannot take work, or is on another device.
  absl::Status Check(const Stream& stream) const;

  // Returns pinned memory to stage a transfer in, so that a GPU's copy does not block the caller.
  // Returns nothing if the device is the host, or if the arena has no room.
  absl::StatusOr<std::optional<HostBuffer>> Staging(Bytes size) const;

  absl::Status Upload(const Blob& to, HostTensor value, const Stream& stream,
                      std::source_location where) const;

  // Calls Copy(), and tells the observer when the copy starts and ends.
  absl::Status Transfer(TransferEvent::Kind kind, const Buffer& to, const Buffer& from,
                        Bytes from_offset, const Stream& stream, std::source_location where) const;

 private:
  const std::shared_ptr<SyncManager> sync_;
  const Pool pool_;
  const PinnedArena arena_;
  const bool host_accessible_;
  // Null if there is none. Callbacks share it, since they may outlive this.
  const std::shared_ptr<const Observer> observer_;
  mutable std::atomic<uint64_t> transfers_ = 0;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_MEMORY_INTERNAL_TENSOR_DEVICE_H_
