// Follows the storages that a model's call computes from paged weights alone: their casts, and
// dequantised copies.
//
// Such a storage is as large as a weight, and autograd or autocast's cache may keep one for every
// layer. So once an operator has used it on an activation, and it is still alive when the next
// weight is needed, it is sent home. That frees its memory, so it is done only while the thread and
// the stream that made it have been its only users, and nobody has asked for its address.
// Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_
#define TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pager/arguments.h"
#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

class DerivedStorages {
 public:
  static DerivedStorages& Get();
  // While this is false, operators with no paged operand need not be followed.
  static bool any() { return any_.load(std::memory_order_acquire); }

  // Lets go of the call's operands that someone other than their maker is about to use.
  void ForgetShared(const Call& call);
  // The storage stays where it is from now on.
  void Forget(const c10::StorageImpl* storage);

  // Calls `run`, which runs the kernel, and notes what that used and made.
  void Follow(const Call& call, void (*run)(const Call&));
  // Sends home those of the calling thread's that have been used, and forgets its others.
  void EndCall();

  // Whether it is being followed, and has not been changed since it was made.
  bool IsUnchanged(const c10::StorageImpl* storage);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::shared_ptr<Pager> pager;
    c10::Stream stream;
    std::thread::id maker = std::this_thread::get_id();
    bool used = false;
    bool written = false;
  };

  struct Operands {
    // That of a weight among them, or of what was derived from one. Null if there is neither.
    std::shared_ptr<Pager> pager;
    bool any_paged = false;
    // The most elements that one of those has, and that any other has.
    int64_t largest_weight = 0;
    int64_t largest_other = 0;
    c10::SmallVector<const c10::StorageImpl*, 2> derived;
  };

  Entry* Find(const c10::StorageImpl* storage) TG_LOCKS_REQUIRED(mu_);
  template <typename Predicate>
  void EraseIf(Predicate predicate) TG_LOCKS_REQUIRED(mu_);
  void Erase(const c10::StorageImpl* storage) TG_LOCKS_REQUIRED(mu_);
  Operands Inspect(const Call& call);
  // Returns whether any result is derived.
  bool AddResults(const Call& call, const Operands& operands) TG_LOCKS_REQUIRED(mu_);
  void SendUsedHome();

  static inline std::atomic<bool> any_ = false;

  Mutex mu_;
  std::vector<Entry> entries_ TG_GUARDED_BY(mu_);
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_
