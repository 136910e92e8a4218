// Where a storage's bytes are kept while they are off the device.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_H_
#define TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_H_

#include <cstddef>
#include <cstdint>
#include <memory>

#include "tidegate/io/file.h"

namespace tidegate::internal {

// At most one of `memory`, `checkpoint` and `spill` is set.
struct Home {
  bool exists() const { return memory != nullptr || checkpoint != nullptr || spill != nullptr; }

  std::byte* memory = nullptr;
  std::shared_ptr<const FileInfo> checkpoint;
  // The spill file. A writable home starts on a page of it, and owns its last page.
  std::shared_ptr<File> spill;
  uint64_t offset = 0;
  bool pinned = false;
  bool writable = false;
  // Whether the caller can see the home, also after the offloader is gone.
  bool callers = false;
  // Keeps the home alive. The home is freed when the last copy of this pointer is gone.
  std::shared_ptr<const void> owner;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_HOST_HOME_H_
