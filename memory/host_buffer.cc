#include "tidegate/memory/host_buffer.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/blob/buffer_state.h"

namespace tidegate {

using internal::BufferState;

absl::StatusOr<HostBuffer> HostBuffer::Allocate(const PinnedArena& arena, Bytes size,
                                                std::string label, Bytes alignment) {
  auto state = std::make_shared<BufferState>(arena.allocator_, Stream(), size, std::move(label));
  TG_RETURN_IF_ERROR(state->AllocateForHost(alignment));
  return HostBuffer(std::move(state));
}

absl::StatusOr<HostBuffer> HostBuffer::Wrap(std::shared_ptr<SyncManager> sync, void* data,
                                            Bytes size, SyncManager::Release deleter,
                                            std::string label) {
  BufferState::External external = {.data = static_cast<std::byte*>(data),
                                    .deleter = std::move(deleter)};
  TG_ASSIGN_OR_RETURN(
      auto state, BufferState::Wrap(std::move(sync), std::move(external), size, std::move(label)));
  return HostBuffer(std::move(state));
}

}  // namespace tidegate
