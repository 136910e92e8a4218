// Leased memory as a blob, whose handles keep the lease open.
//
// The lease ends as soon as the last handle is dropped. A blob's deleter would be too late: it runs
// only once the work is complete, and the next unit's load has to be queued before that.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_LEASED_BLOB_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_LEASED_BLOB_H_

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/memory/blob.h"
#include "tidegate/offload/lease.h"

namespace tidegate::internal {

struct StreamLease {
  Lease lease;
  Stream stream;
};

// Thread-compatible. The blobs that it gives out are thread-safe, like any other blob.
class LeasedBlob : public std::enable_shared_from_this<LeasedBlob> {
 public:
  static absl::StatusOr<std::shared_ptr<LeasedBlob>> Open(const std::shared_ptr<SyncManager>& sync,
                                                          std::shared_ptr<StreamLease> lease,
                                                          StorageId storage, std::string label);

  LeasedBlob(std::shared_ptr<StreamLease> lease, Blob blob, bool writable)
      : leases_{std::move(lease)}, blob_(std::move(blob)), writable_(writable) {}
  LeasedBlob(const LeasedBlob&) = delete;
  LeasedBlob& operator=(const LeasedBlob&) = delete;
  ~LeasedBlob();

  const Stream& stream() const { return blob_.stream(); }
  bool writable() const { return writable_; }
  // Keeps a second lease open, under which the blob may be written. REQUIRES: `lease` is on
  // stream(), and may write the storage.
  absl::Status AllowWrites(std::shared_ptr<StreamLease> lease);

  // Returns a handle to the blob that keeps this object, and so its leases, alive.
  Blob blob();

 private:
  // Puts the stream after all of the blob's uses so far, and before all that follow.
  absl::Status Join(const Stream& stream) const;

  std::vector<std::shared_ptr<StreamLease>> leases_;
  const Blob blob_;
  bool writable_;
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_LEASED_BLOB_H_
