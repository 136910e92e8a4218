// A CcclResource on one stream, as the kind of memory resource that Thrust takes.
//
//   tidegate::ThrustResource temporaries(resource, stream);
//   thrust::sort(thrust::cuda::par_nosync(&temporaries).on(stream), first, last);
//
// A container fills and copies itself on the default stream, so give it a resource on that one.
// Its free does not wait for the device as cudaFree() does: work on other streams must be complete.
// It adds no cost to CcclResource's. Thread-safe.

#ifndef TIDEGATE_EMBED_ADAPTERS_CCCL_THRUST_H_
#define TIDEGATE_EMBED_ADAPTERS_CCCL_THRUST_H_

#include <thrust/device_ptr.h>
#include <thrust/mr/allocator.h>
#include <thrust/mr/memory_resource.h>

#include <cstddef>

#include "tidegate/adapters/cccl.h"

namespace tidegate {

class ThrustResource final : public thrust::mr::memory_resource<thrust::device_ptr<void>> {
 public:
  explicit ThrustResource(const CcclResource& resource, cuda::stream_ref stream = cudaStream_t{})
      : resource_(resource), stream_(stream) {}

  pointer do_allocate(std::size_t size, std::size_t alignment) override {
    return pointer(resource_.allocate(stream_, size, alignment));
  }
  void do_deallocate(pointer address, std::size_t size, std::size_t alignment) override {
    resource_.deallocate(stream_, address.get(), size, alignment);
  }

 private:
  CcclResource resource_;
  cuda::stream_ref stream_;
};

// For containers. It is made from a pointer to the resource, which must outlive them.
template <typename T>
using ThrustAllocator = thrust::mr::allocator<T, ThrustResource>;

}  // namespace tidegate

#endif  // TIDEGATE_EMBED_ADAPTERS_CCCL_THRUST_H_
