// Makes paged storages' own data pointers valid for a while, for kernels that take raw pointers.
//
// On a GPU they point at the device copies, for work on the stream that is current at the start.
// On the CPU they are valid anyway, and this only keeps the homes from being put away meanwhile.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_EXPOSURE_H_
#define TIDEGATE_EMBED_TORCH_PAGER_EXPOSURE_H_

#include <c10/core/Storage.h>

#include <optional>
#include <span>
#include <vector>

#include "tidegate/torch/pager/loan.h"

namespace tidegate::pytorch {

class Exposure {
 public:
  // It skips storages that are not paged. The first `written` of them may be written.
  Exposure(std::span<c10::StorageImpl* const> storages, size_t written);
  Exposure(const Exposure&) = delete;
  Exposure& operator=(const Exposure&) = delete;
  ~Exposure();

 private:
  struct Exposed {
    c10::Storage storage;
    size_t use;
  };

  // A call that exposes weights as it goes holds one lease while it asks for the next. Two such
  // threads could each wait for the other's room, so they take turns.
  class Turn {
   public:
    Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    // On any thread.
    ~Turn();

   private:
    bool taken_ = false;
  };

  void Count(ptrdiff_t sign);

  std::optional<Turn> turn_;
  Loan loan_;
  std::vector<Exposed> exposed_;
};

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_EXPOSURE_H_
