#include "tidegate/offload/internal/module/leased_blob.h"

#include "tidegate/base/status.h"

namespace tidegate::internal {

absl::StatusOr<std::shared_ptr<LeasedBlob>> LeasedBlob::Open(
    const std::shared_ptr<SyncManager>& sync, std::shared_ptr<StreamLease> lease, StorageId storage,
    std::string label) {
  const std::span<const std::byte> bytes = lease->lease.bytes(storage);
  // A blob has no const form. Only GetMutable() allows writes to this one.
  TG_ASSIGN_OR_RETURN(Blob blob,
                      Blob::Wrap(sync, lease->stream, const_cast<std::byte*>(bytes.data()),
                                 Bytes(bytes.size()), nullptr, std::move(label)));
  const bool writable = lease->lease.mutable_bytes(storage).size() == bytes.size();
  return std::make_shared<LeasedBlob>(std::move(lease), std::move(blob), writable);
}

// A lease covers only its own stream's work, and the blob may have been used on other streams. So
// the lease's stream waits for those uses before the lease closes.
LeasedBlob::~LeasedBlob() {
  if (Join(stream()).ok()) return;
  // The lease's stream has been retired, so the host waits instead. If no stream can be made, the
  // SyncManager has shut down or the device has failed, and the memory will not be used again.
  SyncManager& sync = *blob_.sync();
  const absl::StatusOr<Stream> last = sync.NewStream("end of a lease", stream().device());
  if (!last.ok()) return;
  if (Join(*last).ok()) sync.HostWait(sync.Mark(*last)).IgnoreError();
  sync.Retire(*last).IgnoreError();
}

absl::Status LeasedBlob::AllowWrites(std::shared_ptr<StreamLease> lease) {
  leases_.push_back(std::move(lease));
  TG_RETURN_IF_ERROR(Join(stream()));
  writable_ = true;
  return absl::OkStatus();
}

Blob LeasedBlob::blob() { return blob_.Alias(shared_from_this()); }

absl::Status LeasedBlob::Join(const Stream& stream) const { return blob_.Barrier(stream); }

}  // namespace tidegate::internal
