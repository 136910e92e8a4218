// Follows the storages that a model's call computes from paged weights alone: their casts, and
// dequantised copies.
//
// Such a storage is as large as a weight, and autograd or autocast's cache may keep one for every
// layer. So once an operator has used it on an activation, and it is still alive when the next
// weight is needed, it is sent home. A wrong guess costs time, never a result. Each thread has its
// own.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_
#define TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>
#include <c10/util/SmallVector.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "tidegate/torch/pager/arguments.h"
#include "tidegate/torch/pager/pager.h"

namespace tidegate::pytorch {

class DerivedStorages {
 public:
  static DerivedStorages& OfThisThread();

  bool empty() const { return entries_.empty(); }

  // Calls `run`, which runs the kernel, and notes what that used and made.
  void Follow(const Call& call, void (*run)(const Call&));
  // Sends home those that have been used, and forgets the rest.
  void EndCall();

  // Whether it was derived in this call, and has not been changed since.
  bool IsUnchanged(const c10::StorageImpl* storage);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::shared_ptr<Pager> pager;
    c10::Stream stream;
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

  Entry* Find(const c10::StorageImpl* storage);
  Operands Inspect(const Call& call);
  // Returns whether any result is derived.
  bool AddResults(const Call& call, const Operands& operands);
  void SendUsedHome();

  std::vector<Entry> entries_;
  // Set while a kernel runs, which may have any entry's address.
  bool following_ = false;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_DERIVED_H_
