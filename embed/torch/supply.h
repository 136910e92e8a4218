// How a total budget takes part in a device's allocator. The two are in different libraries, so
// they know each other only through these interfaces. Both are thread-safe, and never destroyed.

#ifndef TIDEGATE_EMBED_TORCH_SUPPLY_H_
#define TIDEGATE_EMBED_TORCH_SUPPLY_H_

#include <c10/core/Allocator.h>

#include <cstddef>
#include <string>

#include "tidegate/tidegate.h"

namespace tidegate::pytorch {

// Gets the allocator's requests and frees, and makes room for the requests.
class Overseer {
 public:
  // Null if there is no room, even after evicting.
  virtual void* Allocate(size_t size, tg_stream stream) = 0;
  // Returns the block that the allocator is now to free, which need not start at `address`.
  virtual void* Release(void* address) = 0;
  // Says why the calling thread's request was refused.
  virtual std::string Explain(size_t size) = 0;

 protected:
  ~Overseer() = default;
};

// The allocator's pool for one device. None of these calls reaches the overseer.
class Supply {
 public:
  // Null takes it away.
  virtual void SetOverseer(Overseer* overseer) = 0;

  // Null if the pool has no room.
  virtual void* TryAllocateBlock(size_t size, tg_stream stream) = 0;
  virtual void FreeBlock(void* block) = 0;
  // Throws PyTorch's own error, in the words that programs look for.
  [[noreturn]] virtual void ThrowOutOfMemory(size_t size, const std::string& why) = 0;

  // PyTorch's, for the calling thread. Null on the CPU.
  virtual tg_stream CurrentStream() = 0;
  virtual bool IsCapturing() = 0;

 protected:
  ~Supply() = default;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_SUPPLY_H_
