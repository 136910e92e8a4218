// What the race checker reports. Plain values, which may be kept and passed to any thread.

#ifndef TIDEGATE_DEVICE_CHECK_RACE_H_
#define TIDEGATE_DEVICE_CHECK_RACE_H_

#include <cstdint>
#include <optional>
#include <source_location>
#include <string>

#include "tidegate/base/bytes.h"
#include "tidegate/device/annotation.h"

namespace tidegate {

struct Race {
  enum class Kind : uint8_t {
    // Nothing orders the two accesses, and at least one of them is a write or a new allocation.
    kUnordered,
    // The host read, wrote, reused or released bytes whose work it had not seen complete.
    kBeforeCompletion,
    // The bytes had been freed or unmapped.
    kUseAfterFree,
  };

  struct Access {
    Annotation::What what = Annotation::What::kRead;
    std::string label;
    // The stream's name. Unset for the host.
    std::optional<std::string> stream;
    const void* address = nullptr;
    Bytes size;
    // Where the program made the access. The line is 0 for a direct call of the backend.
    std::source_location where;
  };

  Kind kind = Kind::kUnordered;
  // The two accesses, in the order in which the program submitted them.
  Access earlier;
  Access later;
  // A sentence that says which wait is missing.
  std::string remedy;
  // The whole report, as text for people.
  std::string message;
};

}  // namespace tidegate

#endif  // TIDEGATE_DEVICE_CHECK_RACE_H_
