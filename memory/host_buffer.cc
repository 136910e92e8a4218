#include "tidegate/memory/host_buffer.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/storage.h"

namespace tidegate {

using internal::Storage;

absl::StatusOr<HostBuffer> HostBuffer::Allocate(const PinnedArena& arena, Bytes size,
                                                std::string label, Bytes alignment) {
  auto storage = std::make_shared<Storage>(arena.allocator_, Stream(), size, std::move(label));
  TG_RETURN_IF_ERROR(storage->AllocateForHost(alignment));
  return HostBuffer(std::move(storage));
}

absl::StatusOr<HostBuffer> HostBuffer::Wrap(std::shared_ptr<SyncManager> sync, void* data,
                                            Bytes size, SyncManager::Release deleter,
                                            std::string label) {
  Storage::Foreign foreign = {.data = static_cast<std::byte*>(data), .deleter = std::move(deleter)};
  TG_ASSIGN_OR_RETURN(auto storage,
                      Storage::Wrap(std::move(sync), std::move(foreign), size, std::move(label)));
  return HostBuffer(std::move(storage));
}

}  // namespace tidegate
