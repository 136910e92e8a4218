// Pins that outlive an operator: for addresses that were lent, and for collectives under way.
//
// Every call needs the total's lock.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_HOLDS_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_HOLDS_H_

#include <ATen/core/ivalue.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "tidegate/torch/total/buffer.h"
#include "tidegate/torch/total/room.h"

namespace tidegate::pytorch::total {

// Nothing says when a borrower is done with an address, so that is a guess from where it was asked
// for. A loan ends early only if the alternative is to run out of memory.
enum class LoanTerm : uint8_t {
  // For a kernel's launch. It lasts for some dozens of operators.
  kLaunch,
  // Until a step ends or a model is called, as for saving.
  kStep,
  // The same, for a borrower that runs beside the program. Only the CPU has it.
  kAtHome,
  kForever,
};

class Holds {
 public:
  Holds(Room& room, Swapper& swapper, Lock& lock) : room_(room), swapper_(swapper), lock_(lock) {}

  size_t lent_bytes() const { return lent_bytes_; }
  // The buffer counts as written. REQUIRES: its storage points at its block.
  void Lend(Buffer& buffer, LoanTerm term);
  void EndStepLoans();
  // For a launch's term, operators work at the home too, so that the borrower sees what they do.
  // REQUIRES: it is away, and has no block.
  void LendHome(Buffer& buffer);
  bool IsLentAtHome(const Buffer& buffer) const {
    return buffer.pins_at_home > 0 || buffer.home_lent_until > operators_;
  }

  // Keeps the buffers pinned until the collective's Work is gone or has been waited for. Waiting
  // for one that is not `waitable` could block the call that the other side is waiting for.
  void AddCollective(std::vector<std::shared_ptr<Buffer>> buffers, const c10::IValue& work,
                     bool waitable);

  // Counts an operator, and ends what has expired.
  void Tick();
  // Ends the oldest hold that can be ended. Returns false if there is none.
  bool EndOne();

 private:
  struct Loan {
    std::shared_ptr<Buffer> buffer;
    uint64_t made_at;
    bool for_step;
  };

  struct Collective {
    std::vector<std::shared_ptr<Buffer>> buffers;
    c10::weak_intrusive_ptr<torch::CustomClassHolder> work;
    // On a GPU the Work may be dropped while its stream still runs, so only a wait ends the hold.
    c10::intrusive_ptr<torch::CustomClassHolder> kept_work;
    c10::ClassTypePtr type;
    bool waitable;
    uint64_t made_at;
  };

  void Unpin(Buffer& buffer);
  template <typename Predicate>
  void EndLoansIf(Predicate predicate);
  // For the oldest that is waitable. Returns false if there is none.
  bool WaitForCollective();

  Room& room_;
  Swapper& swapper_;
  Lock& lock_;
  uint64_t operators_ = 0;
  // Both are oldest first.
  std::deque<Loan> loans_;
  std::deque<Collective> collectives_;
  size_t lent_bytes_ = 0;
};

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_HOLDS_H_
