#include "tidegate/memory/blob.h"

#include "tidegate/base/status.h"
#include "tidegate/memory/internal/storage.h"

namespace tidegate {

using internal::Storage;

Blob::Blob(const Pool& pool, const Stream& stream, Bytes size, std::string label)
    : Blob(std::make_shared<Storage>(pool.allocator_, stream, size, std::move(label)), stream) {}

absl::StatusOr<Blob> Blob::Wrap(std::shared_ptr<SyncManager> sync, const Stream& stream, void* data,
                                Bytes size, SyncManager::Release deleter, std::string label) {
  TG_RETURN_IF_ERROR(sync->Check(stream));
  TG_ASSIGN_OR_RETURN(const DeviceInfo info, sync->backend().DescribeDevice(stream.device()));
  Storage::Foreign foreign = {static_cast<std::byte*>(data), stream.device(), info.host_accessible,
                              sync->Mark(stream), std::move(deleter)};
  TG_ASSIGN_OR_RETURN(auto storage,
                      Storage::Wrap(std::move(sync), std::move(foreign), size, std::move(label)));
  return Blob(std::move(storage), stream);
}

absl::StatusOr<Blob> Blob::Borrow(const Stream& stream) const {
  if (!empty()) {
    TG_RETURN_IF_ERROR(storage()->sync().Check(stream));
    TG_RETURN_IF_ERROR(storage()->EnableAccess(stream));
  }
  return Blob(storage(), stream);
}

}  // namespace tidegate
