// One model's offloader and host store, as the storages that are paged through them see them.
//
// Each of those storages keeps the pager alive, so tensors may outlive their model. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_PAGER_H_
#define TIDEGATE_EMBED_TORCH_PAGER_PAGER_H_

#include <c10/core/Device.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "tidegate/tidegate.h"
#include "tidegate/torch/mutex.h"
#include "tidegate/torch/pager/recent_homes.h"
#include "tidegate/torch/pager/unit_table.h"

namespace tidegate::pytorch {

// Writes the native handle of PyTorch's current stream on a GPU. Returns 0 on success.
using CurrentStreamFunction = int32_t (*)(int32_t device, void** stream);

class Pager {
 public:
  struct Setup {
    c10::Device device;
    std::shared_ptr<tg_runtime> runtime;
    std::shared_ptr<tg_homes> homes;
    // Null on the CPU.
    CurrentStreamFunction current_stream = nullptr;
    size_t budget = 0;
    size_t granule = 0;
    // Pinned memory for staging, for caching files, and for storages that have no mapped home.
    size_t pinned_limit = 0;
    // Whether the budget grows to what an operator needs.
    bool elastic = false;
  };

  explicit Pager(Setup setup);
  Pager(const Pager&) = delete;
  Pager& operator=(const Pager&) = delete;
  ~Pager();

  c10::Device device() const { return setup_.device; }
  bool on_host() const { return device().is_cpu(); }
  tg_offloader* offloader() const { return offloader_; }
  tg_homes* homes() const { return setup_.homes.get(); }
  UnitTable& units() { return units_; }
  RecentHomes& recent_homes() { return recent_homes_; }

  // A forked child can use the homes, and nothing else.
  bool inherited() const;
  // On the CPU, operators compute on the homes once the model is no longer offloaded.
  bool retired() const { return retired_; }
  void Retire() { retired_ = true; }

  // On a GPU, the pager for gradients and other storages that come and go. They are outside the
  // budget, and would make the weights' order of use differ in every pass.
  std::shared_ptr<Pager> ScratchPager();
  std::shared_ptr<Pager> ScratchPagerIfAny() const;

  void SetBudget(size_t budget);
  bool CanHold(size_t footprint) const;

  uint64_t weights_lost() const { return weights_lost_; }
  void NoteWeightLost() { ++weights_lost_; }

  // Leases the storages for the current stream, or for the host. Unset if the budget is too small
  // for them. It waits its turn if other threads' leases are in the way.
  std::optional<Lease> Acquire(const Members& members);
  // Counts the leases that stay open across operators, which the others have to fit beside.
  void AddExposed(ptrdiff_t bytes) { exposed_ += bytes; }
  // The largest budget that the calling thread's call of the model has needed and not had, or 0.
  size_t TakeShortfall();

 private:
  void NoteShortfall(size_t needed);

  const Setup setup_;
  const uint64_t forks_at_birth_;
  tg_offloader* offloader_ = nullptr;
  UnitTable units_;
  RecentHomes recent_homes_;
  std::atomic<size_t> budget_;
  std::atomic<size_t> exposed_ = 0;
  std::atomic<uint64_t> weights_lost_ = 0;
  std::atomic<bool> retired_ = false;

  mutable Mutex mu_;
  std::shared_ptr<Pager> scratch_ TG_GUARDED_BY(mu_);
};

// Whether the calling thread is inside a call of an offloaded model.
inline thread_local bool in_model_call = false;

}  // namespace tidegate::pytorch

#endif  // TIDEGATE_EMBED_TORCH_PAGER_PAGER_H_
