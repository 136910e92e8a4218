// One device's reserved ranges and the memory mapped into them. Thread-safe.
//
// The driver unmaps only what it mapped in one piece, so Map() gives each granule a handle of its
// own, and MapExtent() gives one to the whole range.

#ifndef TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
#define TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_

#include <cstddef>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/device/cuda/internal/context.h"
#include "tidegate/device/cuda/internal/driver.h"

namespace tidegate::internal {

class CudaAddressSpace {
 public:
  // `context` must outlive this object. REQUIRES: the device can map in units of `granule` with
  // each of `choices`, which are in order of preference.
  CudaAddressSpace(CudaContext& context, Bytes granule, std::vector<CUmemAllocationProp> choices);

  // These behave as Backend's methods do.
  absl::StatusOr<std::byte*> Reserve(Bytes size);
  absl::Status Unreserve(std::byte* address, Bytes size);
  absl::Status Map(std::byte* address, Bytes size) { return MapPieces(address, size, granule_); }
  absl::Status MapExtent(std::byte* address, Bytes size) { return MapPieces(address, size, size); }
  absl::Status Unmap(std::byte* address, Bytes size);

  // Gives the device `peer` access to present and future mappings. cuCtxEnablePeerAccess() does not
  // cover mapped memory.
  absl::Status ShareWith(CUdevice peer);

 private:
  // Checks the range, and calls `work` in the context with mutex_ held.
  template <typename Work>
  absl::Status WithRange(const std::byte* address, Bytes size, Work work);

  // Maps the range with one physical allocation for each `piece` of it.
  absl::Status MapPieces(std::byte* address, Bytes size, Bytes piece);

  // Returns the start of the mapping that has bytes on both sides of `edge`, or 0.
  CUdeviceptr MappingAcross(CUdeviceptr edge) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool AnyMapped(CUdeviceptr begin, Bytes size) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // These three also require that the context is current. TryMap() undoes its work if it fails.
  absl::Status TryMap(CUdeviceptr begin, Bytes size, Bytes piece, const CUmemAllocationProp& memory)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status MapPiece(CUdeviceptr address, Bytes size, const CUmemAllocationProp& memory)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status UnmapPiece(CUdeviceptr address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  CudaContext& context_;
  const CudaDriver& driver_;
  const Bytes granule_;

  // This is held across slow driver calls, so no submission, record or query takes it.
  Mutex mutex_;
  // The size of each of the driver's mappings, by its address.
  absl::btree_map<CUdeviceptr, Bytes> mapped_ ABSL_GUARDED_BY(mutex_);
  // The ways to create memory. One is dropped when it has failed where a later one worked.
  std::vector<CUmemAllocationProp> choices_ ABSL_GUARDED_BY(mutex_);
  // The devices that may read and write each new mapping.
  std::vector<CUmemAccessDesc> access_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_DEVICE_CUDA_INTERNAL_ADDRESS_SPACE_H_
