// The memory and layout behind a tg_dlpack and all of its exports. Thread-safe.
//
// It is shared, and when its last owner is gone it gives the memory back after every use that they
// noted. It needs nothing of the runtime's handle, which may have been closed by then.

#ifndef TIDEGATE_EMBED_ADAPTERS_DLPACK_TENSOR_H_
#define TIDEGATE_EMBED_ADAPTERS_DLPACK_TENSOR_H_

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>

#include "absl/container/inlined_vector.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "tidegate/base/bytes.h"
#include "tidegate/base/internal/mutex.h"
#include "tidegate/base/internal/process.h"
#include "tidegate/sync/sync_manager.h"

namespace tidegate::internal {

// Checks the type and the shape, and returns the size of a compact tensor that has them.
absl::StatusOr<Bytes> CompactSize(const DLTensor& view);

class DlpackTensor {
 public:
  // Frees the memory. Its fence covers all the work that uses the memory, which may still be
  // running.
  using GiveBack = absl::AnyInvocable<void(SyncManager&, const Fence&) &&>;

  // It copies the shape and the strides; null strides mean compact. REQUIRES: CompactSize() is OK.
  DlpackTensor(std::shared_ptr<SyncManager> sync, const DLTensor& view, uint64_t flags);
  DlpackTensor(const DlpackTensor&) = delete;
  DlpackTensor& operator=(const DlpackTensor&) = delete;
  ~DlpackTensor();

  // Makes this object the memory's owner; before this call, destroying it frees nothing. REQUIRES:
  // the object is not shared yet.
  void Own(GiveBack give_back) { give_back_ = std::move(give_back); }
  // Keeps the memory until the work submitted to `stream` so far is done with it.
  void NoteUse(const Stream& stream);

  SyncManager& sync() const { return *sync_; }
  const DLTensor& view() const { return view_; }
  uint64_t flags() const { return flags_; }

 private:
  const ProcessStamp process_;
  const std::shared_ptr<SyncManager> sync_;
  // The shape, and then the strides.
  absl::InlinedVector<int64_t, 8> layout_;
  DLTensor view_;
  const uint64_t flags_;
  GiveBack give_back_;

  Mutex mu_;
  Fence uses_ ABSL_GUARDED_BY(mu_);
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_EMBED_ADAPTERS_DLPACK_TENSOR_H_
