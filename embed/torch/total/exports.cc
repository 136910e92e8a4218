#include "tidegate/torch/total/exports.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/handle.h"
#include "tidegate/torch/pager/interception.h"
#include "tidegate/torch/total/deferred_work.h"
#include "tidegate/torch/total/home_trimmer.h"
#include "tidegate/torch/total/lending.h"
#include "tidegate/torch/total/operation.h"
#include "tidegate/torch/total/operators.h"
#include "tidegate/torch/total/phase.h"
#include "tidegate/torch/total/weights.h"

namespace tidegate::pytorch::total {
namespace {

class Membership {
 public:
  Membership(Total& total, size_t budget, size_t budget_after)
      : total_(total), model_(std::make_shared<Model>(Model{budget != 0 ? budget : kNoLimit})) {
    total.Join(budget_after);
  }
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;
  ~Membership() {
    if (total_.is_inherited()) return;
    ReleaseWeights(total_, *model_);
    total_.Leave();
  }

  Total& total() const { return total_; }
  const std::shared_ptr<Model>& model() const { return model_; }

 private:
  Total& total_;
  const std::shared_ptr<Model> model_;
};

// Pins that last until it is destroyed, on any thread.
class LastingPins {
 public:
  LastingPins(std::span<c10::StorageImpl* const> storages, size_t written) {
    constexpr uint64_t kRawKernel = 2;
    Operation operation("a kernel that is no operator", kRawKernel);
    for (size_t i = 0; i < storages.size(); ++i) {
      operation.Add(*storages[i], i < written ? Access::kWrite : Access::kRead);
      storages_.emplace_back(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storages[i]));
    }
    operation.Begin();
    operation.ForEachPart([this](Total& total, const PinnedBuffers& pinned) {
      const std::scoped_lock lock(total.lock());
      for (const PinnedBuffer& one : pinned) {
        ++one.buffer->pins;
        one.buffer->pins_at_home += one.at_home ? 1 : 0;
      }
      parts_.emplace_back(&total, pinned);
    });
    operation.End();
  }
  LastingPins(const LastingPins&) = delete;
  LastingPins& operator=(const LastingPins&) = delete;
  ~LastingPins() {
    for (auto& [total, pinned] : parts_) total->Unpin(pinned, {}, {}, /*succeeded=*/true);
  }

 private:
  std::vector<c10::Storage> storages_;
  std::vector<std::pair<Total*, PinnedBuffers>> parts_;
};

}  // namespace
}  // namespace tidegate::pytorch::total

using namespace tidegate::pytorch;  // NOLINT(google-*)

const char* tg_pytorch_total_open(int32_t device, Supply* supply, tg_runtime* runtime,
                                  tg_pytorch_total** total) {
  return MessageOfFailure([=] {
    *total = &total::Total::Open(
        device < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, device), *supply, runtime);
    InterceptOperators();
    total::InterceptAllocations();
  });
}

const char* tg_pytorch_total_set_space(tg_pytorch_total* total, tg_swap* space,
                                       uint64_t cache_limit) {
  return MessageOfFailure([=] { total->SetSpace({space, tg_swap_close}, cache_limit); });
}

const char* tg_pytorch_total_set_limit(tg_pytorch_total* total, uint64_t limit, uint64_t plan_above,
                                       uint64_t outside) {
  return MessageOfFailure([=] { total->SetLimit(limit, plan_above, outside); });
}

int32_t tg_pytorch_total_members(tg_pytorch_total* total) { return total->members(); }

const char* tg_pytorch_total_figures(tg_pytorch_total* total, tg_pytorch_total::Figures* figures) {
  return MessageOfFailure([=] { *figures = total->figures(); });
}

const char* tg_pytorch_total_end_step(tg_pytorch_total* total) {
  return MessageOfFailure([=] { total->EndStep(); });
}

const char* tg_pytorch_total_settle(tg_pytorch_total* total) {
  return MessageOfFailure([=] { total::DeferredWork::RunAll(*total); });
}

const char* tg_pytorch_total_dissolve(tg_pytorch_total* total) {
  return MessageOfFailure([=] { total->Dissolve(); });
}

int32_t tg_pytorch_total_enter_phase(int32_t phase) {
  return static_cast<int32_t>(std::exchange(total::phase, static_cast<total::Phase>(phase)));
}

const char* tg_pytorch_total_begin_call(tg_pytorch_total* total) {
  return MessageOfFailure([=] {
    InterceptOperators();
    total::HomeTrimmer::Get().Clear();
    const std::scoped_lock lock(total->lock());
    total->holds().EndStepLoans();
  });
}

int32_t tg_pytorch_total_is_planning(tg_pytorch_total* total) {
  return total->is_counting() ? 1 : 0;
}

const char* tg_pytorch_total_join(tg_pytorch_total* total, c10::StorageImpl* member,
                                  uint64_t budget, uint64_t budget_after) {
  return MessageOfFailure(
      [=] { Own(member, std::make_unique<total::Membership>(*total, budget, budget_after)); });
}

const char* tg_pytorch_total_weight_bytes(c10::StorageImpl* member, uint64_t* now, uint64_t* peak) {
  return MessageOfFailure([=] {
    const auto& membership = OwnedBy<total::Membership>(member);
    const std::scoped_lock lock(membership.total().lock());
    *now = membership.model()->resident;
    *peak = membership.model()->peak_resident;
  });
}

const char* tg_pytorch_total_park(c10::StorageImpl* member) {
  return MessageOfFailure([=] {
    const auto& membership = OwnedBy<total::Membership>(member);
    total::Park(membership.total(), *membership.model());
  });
}

const char* tg_pytorch_total_take_weight(c10::StorageImpl* member, c10::StorageImpl* storage,
                                         const char* name, int32_t kept, int32_t* taken) {
  return MessageOfFailure([=] {
    const auto& membership = OwnedBy<total::Membership>(member);
    *taken = total::TakeWeight(membership.total(), *storage, name, membership.model(), kept != 0)
                 ? 1
                 : 0;
  });
}

const char* tg_pytorch_total_new_weight(tg_pytorch_total* total, c10::StorageImpl* storage,
                                        const char* name, const tg_home_info* home) {
  return MessageOfFailure([=] {
    const std::scoped_lock lock(total->lock());
    total->swapper().AddInFile(*storage, name, home->size, home->path, home->offset);
  });
}

int32_t tg_pytorch_total_classify(c10::StorageImpl* storage, int32_t kind) {
  total::Total* const total = total::Total::Of(storage->device());
  if (total == nullptr || storage->nbytes() < total::kSmallestMovable) return 1;
  return total::Classify(*total, *storage, static_cast<total::Kind>(kind)) ? 1 : 0;
}

int32_t tg_pytorch_total_whereabouts(c10::StorageImpl* storage) {
  total::Total* const total = total::Total::Of(storage->device());
  if (total == nullptr || storage->nbytes() < total::kSmallestMovable) return 0;
  const std::scoped_lock lock(total->lock());
  const auto buffer = total->swapper().Find(*storage, total::Operation::MayAttach());
  if (buffer != nullptr) total->room().List(*buffer);
  if (buffer == nullptr) return 0;
  return buffer->is_away() || buffer->deferred != nullptr ? 2 : 1;
}

const char* tg_pytorch_total_version(c10::StorageImpl* storage, uint64_t* version) {
  return MessageOfFailure([=] {
    if (total::Total* const total = total::Total::Of(storage->device()))
      std::ranges::copy(total::VersionOf(*total, *storage), version);
  });
}

const char* tg_pytorch_total_lend(c10::StorageImpl* storage, int32_t term, void** address) {
  return MessageOfFailure([=] {
    total::Total* const total = total::Total::Of(storage->device());
    // The backward pass runs on threads whose phase Python has not set.
    auto chosen = static_cast<total::LoanTerm>(term);
    if (chosen != total::LoanTerm::kForever &&
        (total::phase != total::Phase::kOutside || total::InBackwardPass() ||
         !total::Operation::MayAttach()))
      chosen = total::LoanTerm::kLaunch;
    *address = total != nullptr ? total::Lend(*total, *storage, chosen) : nullptr;
  });
}

const char* tg_pytorch_total_pin(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                                 size_t count, size_t written, int32_t as_alias) {
  return MessageOfFailure([=] {
    total::Total* const total = as_alias != 0 ? total::Total::Of(storages[0]->device()) : nullptr;
    if (total != nullptr) total::PrepareExport(*total, *storages[0]);
    auto pins = std::make_unique<total::LastingPins>(std::span(storages, count), written);
    Own(handle, std::move(pins), as_alias != 0 ? storages[0]->mutable_data() : nullptr);
    if (as_alias == 0) return;
    handle->set_nbytes(storages[0]->nbytes());
    handle->set_resizable(false);
  });
}

const char* tg_pytorch_total_adamw(tg_pytorch_total* total, tg_adamw* adamw,
                                   const total::TensorUpdate* updates, size_t count,
                                   int32_t may_defer) {
  return MessageOfFailure(
      [=] { total::UpdateWithAdamW(*total, adamw, {updates, count}, may_defer != 0); });
}
