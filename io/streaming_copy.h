// A copy for bytes that will not be read soon.

#ifndef TIDEGATE_IO_STREAMING_COPY_H_
#define TIDEGATE_IO_STREAMING_COPY_H_

#include <cstddef>
#include <span>

namespace tidegate::internal {

// As memcpy, but with non-temporal stores, which neither read the destination into the cache nor
// evict what other threads are computing on. Out of a staging buffer it takes about half the
// processor time. REQUIRES: the two do not overlap.
void StreamingCopy(std::byte* to, std::span<const std::byte> from);

}  // namespace tidegate::internal

#endif  // TIDEGATE_IO_STREAMING_COPY_H_
