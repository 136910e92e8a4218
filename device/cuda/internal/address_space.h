// One device's reserved ranges and the memory mapped into them. Thread-safe.
//
// The driver unmaps only what it mapped in one piece, so each granule has a handle of its own.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_

#include <cstddef>
#include <optional>
#include <vector>

#include "absl/container/btree_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

// The driver's unit of mapping, or nothing if the device cannot map. It starts no context.
absl::StatusOr<std::optional<Bytes>> QueryCudaGranularity(const CudaDriver& driver,
                                                          CUdevice device);

class CudaAddressSpace {
 public:
  // `context` must outlive this object. REQUIRES: the device can map in units of `granule`.
  CudaAddressSpace(CudaContext& context, Bytes granule);

  // These behave as Backend's methods do.
  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size);
  absl::Status Unmap(std::byte* address, Bytes size);

  // Gives the device `peer` access to present and future mappings. cuCtxEnablePeerAccess() does not
  // cover mapped memory.
  absl::Status ShareWith(CUdevice peer);

 private:
  // Checks the range, and calls `work` in the context with mutex_ held.
  template <typename Work>
  absl::Status WithRange(const std::byte* address, Bytes size, Work work);

  // These three also require that the context is current.
  Bytes MappedWithin(const std::byte* address, Bytes size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MapGranule(CUdeviceptr address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status UnmapGranule(CUdeviceptr address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  CudaContext& context_;
  const CudaDriver& driver_;
  const Bytes granule_;

  // This is held across slow driver calls, so no submission, record or query takes it.
  Mutex mutex_;
  absl::btree_set<CUdeviceptr> mapped_ ABSL_GUARDED_BY(mutex_);
  // The devices that may read and write each new mapping.
  std::vector<CUmemAccessDesc> access_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
