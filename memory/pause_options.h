// The settings of Pool::Pause(), as a plain value.

#ifndef TIDEGATE_MEMORY_PAUSE_OPTIONS_H_
#define TIDEGATE_MEMORY_PAUSE_OPTIONS_H_

#include "absl/time/time.h"
#include "tidegate/memory/budget.h"
#include "tidegate/sync/fence.h"

namespace tidegate {

struct PauseOptions {
  // True saves the contents in pageable host memory. False drops them, so that the memory holds
  // arbitrary bytes after Resume().
  bool keep = true;
  // Work on the memory that the pool cannot know of: that of a PrivatePool, that on memory from
  // AllocateSync(), and what was given only to a later Free().
  Fence uses;
  // How long to wait for the work on the memory.
  absl::Duration timeout = kDefaultMemoryTimeout;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_PAUSE_OPTIONS_H_
