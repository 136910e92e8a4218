// One device's reserved ranges and the memory mapped into them. Thread-safe.
//
// The driver unmaps only what it mapped in one piece, so each granule has a handle of its own.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_

#include <cstddef>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

// The driver's unit of mapping, or nothing if the device cannot map. It starts no context.
absl::StatusOr<std::optional<Bytes>> QueryCudaGranularity(const CudaDriver& driver,
                                                          CUdevice device);

class CudaAddressSpace {
 public:
  // `context` must outlive it. REQUIRES: the device can map in units of `granule`.
  CudaAddressSpace(CudaContext& context, Bytes granule);

  // As in Backend.
  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size);
  absl::Status Unmap(std::byte* address, Bytes size);

  // Opens present and future mappings to `peer`. Enabling a peer's context covers none of them.
  absl::Status ShareWith(CUdevice peer);

 private:
  // Checks the range, and calls `work` in the context with mutex_ held.
  template <typename Work>
  absl::Status WithRange(const std::byte* address, Bytes size, Work work);

  // REQUIRES: WithRange() is the caller.
  Bytes MappedWithin(const std::byte* address, Bytes size) const;
  absl::Status MapGranule(CUdeviceptr address);
  absl::Status UnmapGranule(CUdeviceptr address);

  CudaContext& context_;
  const CudaDriver& driver_;
  const Bytes granule_;

  // Held across slow calls. No submission, record or query takes it.
  std::mutex mutex_;
  absl::btree_set<CUdeviceptr> mapped_;  // Guarded by mutex_.
  std::vector<CUmemAccessDesc> access_;  // Guarded by mutex_.
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
