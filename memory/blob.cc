#include "tidegate/memory/blob.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/blob/buffer_state.h"

namespace tidegate {

using internal::BufferState;

Blob::Blob(const Pool& pool, const Stream& stream, Bytes size, std::string label)
    : Blob(std::make_shared<BufferState>(pool.allocator_, stream, size, std::move(label)), stream) {
}

absl::StatusOr<Blob> Blob::Wrap(std::shared_ptr<SyncManager> sync, const Stream& stream, void* data,
                                Bytes size, SyncManager::Release deleter, std::string label) {
  TG_RETURN_IF_ERROR(sync->Check(stream));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, sync->backend().DescribeDevice(stream.device()));
  BufferState::External external = {static_cast<std::byte*>(data), stream.device(),
                                    info.host_accessible, sync->Mark(stream), std::move(deleter)};
  TG_ASSIGN_OR_RETURN(
      auto state, BufferState::Wrap(std::move(sync), std::move(external), size, std::move(label)));
  return Blob(std::move(state), stream);
}

absl::StatusOr<Blob> Blob::Borrow(const Stream& stream) const {
  if (!empty()) {
    TG_RETURN_IF_ERROR(state()->sync().Check(stream));
    TG_RETURN_IF_ERROR(state()->EnableAccess(stream));
  }
  return Blob(state(), stream);
}

}  // namespace tidegate
