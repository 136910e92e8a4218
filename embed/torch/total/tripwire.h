// Tells whether anyone has asked for a storage's mutable address since a given moment.
//
// Code that is no operator, such as a C++ extension or a compiled kernel, may write through that
// address, or hold it while it allocates. PyTorch checks for copy-on-write whenever it gives the
// address out, and that check is the wire.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_TRIPWIRE_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_TRIPWIRE_H_

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/util/ParallelGuard.h>

namespace tidegate::pytorch::total {

#if TG_TORCH_VERSION >= 213

inline void Arm(c10::StorageImpl& storage) {
  if (!storage.has_materializer()) storage.set_materializer([](c10::StorageImpl*) {});
}

inline bool IsArmed(c10::StorageImpl& storage) { return storage.has_materializer(); }

inline void Disarm(c10::StorageImpl& storage) { storage.clear_materializer(); }

#else

// The clone dies at once, so the storage is the only owner, and a write copies nothing.
inline void Arm(c10::StorageImpl& storage) { c10::impl::cow::lazy_clone_storage(storage); }

inline bool IsArmed(c10::StorageImpl& storage) {
  return c10::impl::cow::is_cow_data_ptr(storage._mutable_data_ptr_no_checks());
}

inline void Disarm(c10::StorageImpl& storage) {
  // PyTorch refuses this in a parallel loop, for fear of a race. The total's lock prevents that.
  const c10::ParallelGuard allowed(false);
  storage.mutable_data();
}

#endif

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_TRIPWIRE_H_
