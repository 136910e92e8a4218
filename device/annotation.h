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
    // The bytes have a new owner. The previous owner's work on them may still be queued.
    kAllocate,
    // The owner will submit no more work on the bytes. What it has submitted may still be queued.
    kFree,
    // The library borrows the bytes from the program, until a kRelease. Borrowed ranges may
    // overlap.
    kBorrow,
    // The library gives the bytes back. All work on them must be complete, unless they are still
    // part of an allocation or of another borrowed range.
    kRelease,
    // The work just submitted to the stream, or else the calling thread, reads or writes the bytes.
    kRead,
    kWrite,
  };

  What what = What::kRead;
  const void* address = nullptr;
  Bytes size;
  // Unset if the calling thread makes the access itself.
  std::optional<StreamHandle> stream;
  // The text is valid only during the call.
  std::string_view label;
  std::source_location where;
};

// An event that only a tracer needs to know of. Unlike an annotation it may be sent under a lock,
// so the receiver must be quick, and must not call the layers above.
struct Notice {
  enum class What : uint8_t {
    // These two begin and end a labelled span: the work submitted to the stream between them, or
    // what the calling thread does. Spans may overlap, and a kEnd closes the latest kBegin with the
    // same label. A span with an address and a size is a transfer of those bytes. A span that ends
    // with only an address was a wait for the transfer to that address.
    kBegin,
    kEnd,
    kAllocated,
    kFreeRequested,
    // The freed blocks that overlap these bytes can now be reused.
    kFreeCompleted,
    // The label is the kind of the live block that contains the address.
    kClassified,
  };

  What what = What::kBegin;
  // Unset for a span of the calling thread, and for a free.
  std::optional<StreamHandle> stream;
  // The text is valid only during the call.
  std::string_view label;
  std::source_location where;

  // These describe a block of memory. The device is unset for the pinned arena, and the size is the
  // one that was requested.
  std::optional<int> device;
  const void* address = nullptr;
  Bytes size;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_ANNOTATION_H_
