// What the layers above tell a backend about their use of memory, for checkers and tracers.

#ifndef TIDEGATE_DEVICE_ANNOTATION_H_
#define TIDEGATE_DEVICE_ANNOTATION_H_

#include <cstdint>
#include <optional>
#include <source_location>
#include <string_view>

#include "tidegate/base/bytes.h"
#include "tidegate/device/handles.h"

namespace tidegate {

struct Annotation {
  enum class What : uint8_t {
    // The bytes have a new owner. Work of the old one may still be queued.
    kAllocate,
    // Their owner will submit no more work on them. What it has submitted may still be queued.
    kFree,
    // Someone else's bytes come into the library's care until a release. Loans may overlap.
    kBorrow,
    // They leave the library's care, so all work on them must be complete, unless an allocation or
    // another loan still holds them.
    kRelease,
    // The work just submitted to the stream, or the calling thread, reads or writes them.
    kRead,
    kWrite,
  };

  What what = What::kRead;
  const void* address = nullptr;
  Bytes size;
  // Unset for the calling thread.
  std::optional<StreamHandle> stream;
  // Valid only during the call.
  std::string_view label;
  std::source_location where;
};

// What only a tracer needs to know. Unlike an annotation it may be given under a lock, so whoever
// takes it must be quick, and must not call the layers above.
struct Notice {
  enum class What : uint8_t {
    // The work that is submitted to the stream in between, or that the calling thread does, has
    // this label. Such spans may overlap; an end belongs to the last beginning with its label.
    // A span with an address and a size is a transfer of those bytes. One that ends with an
    // address alone was a wait for that transfer.
    kBegin,
    kEnd,
    kAllocated,
    kFreeRequested,
    // The frees that overlap these bytes no longer keep them from being used again.
    kFreeCompleted,
  };

  What what = What::kBegin;
  // Unset for the calling thread, and for a free.
  std::optional<StreamHandle> stream;
  // Valid only during the call.
  std::string_view label;
  std::source_location where;

  // For memory. The device is unset for the pinned arena, and the size is as it was requested.
  std::optional<int> device;
  const void* address = nullptr;
  Bytes size;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_ANNOTATION_H_
