// Makes some paged storages usable at once, by the calling thread and its current stream.
//
// It takes one lease from each pager that is involved. On the CPU, whatever is written or does not
// fit is used at home instead. One thread at a time may use a loan.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_LOAN_H_
#define TIDEGATE_EMBED_TORCH_PAGER_LOAN_H_

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <memory>
#include <optional>

#include "tidegate/torch/pager/paged_storage.h"
#include "tidegate/torch/pager/unit_table.h"

namespace tidegate::pytorch {

class Loan {
 public:
  struct Use {
    std::shared_ptr<PagedStorage> paged;
    bool written = false;
    // Set if only this slice of a stack is needed.
    std::optional<size_t> slice;
    // Its device copy, or with a slice, where that would start. Null if it is used at home.
    std::byte* address = nullptr;
    bool at_home = false;
  };

  Loan() = default;
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();

  // Returns its place in uses(). A storage may be added more than once.
  size_t Add(const std::shared_ptr<PagedStorage>& paged, bool written,
             std::optional<size_t> slice = std::nullopt);
  const c10::SmallVector<Use, 4>& uses() const { return uses_; }
  const c10::SmallVector<Lease, 1>& leases() const { return leases_; }

  // Returns false, and holds nothing, if they are on a GPU and do not fit its budget together.
  bool Open();
  // The same, but on the CPU everything is used at home.
  bool OpenInPlace();

 private:
  static void UseAtHome(Use& use);

  c10::SmallVector<Use, 4> uses_;
  c10::SmallVector<Lease, 1> leases_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_LOAN_H_
