// Host memory that stays alive and unchanged for as long as copies to or from it are in flight.
//
// See Buffer for views, sharing and threads.

#ifndef TIDEGATE_MEMORY_HOST_BUFFER_H_
#define TIDEGATE_MEMORY_HOST_BUFFER_H_

#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/memory/buffer.h"
#include "tidegate/memory/pinned_arena.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate {

class HostBuffer : public Buffer {
 public:
  HostBuffer() = default;

  static absl::StatusOr<HostBuffer> Allocate(const PinnedArena& arena, Bytes size,
                                             std::string label = {},
                                             Bytes alignment = PinnedArena::kAlignment);

  // A buffer over someone else's host memory. `deleter`, if any, runs when the buffer is gone and
  // all work on it is complete. After an error the memory is still the caller's.
  static absl::StatusOr<HostBuffer> Wrap(std::shared_ptr<SyncManager> sync, void* data, Bytes size,
                                         SyncManager::Release deleter = nullptr,
                                         std::string label = {});

  // Takes over a vector's memory, which is pageable, without copying it.
  template <typename T>
    requires std::is_trivially_copyable_v<T>
  static absl::StatusOr<HostBuffer> Adopt(std::shared_ptr<SyncManager> sync, std::vector<T> values,
                                          std::string label = {}) {
    T* data = values.data();
    const Bytes size(values.size() * sizeof(T));
    return Wrap(std::move(sync), data, size, [values = std::move(values)] {}, std::move(label));
  }

 private:
  using Buffer::Buffer;
};

}  // namespace tidegate

#endif  // TIDEGATE_MEMORY_HOST_BUFFER_H_
