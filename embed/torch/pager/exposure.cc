#include "tidegate/torch/pager/exposure.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {

namespace {

std::mutex turn_mutex;
std::condition_variable turn_ended;
// The thread whose turn it is, and how many of its exposures count on that.
std::thread::id turn_holder;
int turn_count = 0;

}  // namespace

Exposure::Turn::Turn() {
  // The holder may be waiting for this thread, as when a forward pass hands work to others.
  constexpr std::chrono::seconds kPatience(10);
  const std::thread::id self = std::this_thread::get_id();
  std::unique_lock lock(turn_mutex);
  taken_ =
      turn_ended.wait_for(lock, kPatience, [=] { return turn_count == 0 || turn_holder == self; });
  if (!taken_) return;
  turn_holder = self;
  ++turn_count;
}

Exposure::Turn::~Turn() {
  const std::scoped_lock lock(turn_mutex);
  if (taken_ && --turn_count == 0) turn_ended.notify_all();
}

Exposure::Exposure(std::span<c10::StorageImpl* const> storages, size_t written) {
  for (size_t i = 0; i < storages.size(); ++i) {
    const auto* const paged = FindPaged(storages[i]);
    if (paged == nullptr) continue;
    exposed_.push_back({c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storages[i]),
                        loan_.Add(*paged, i < written)});
  }
  if (in_model_call && !exposed_.empty() && !exposed_.front().storage.device().is_cpu())
    turn_.emplace();
  TORCH_CHECK(loan_.OpenInPlace(),
              "Tidegate: the budget is too small for the weights that one kernel takes");
  for (const auto& [storage, use] : exposed_) {
    if (std::byte* const address = loan_.uses()[use].address)
      Expose(*storage.unsafeGetStorageImpl(), address);
  }
  Count(1);
}

Exposure::~Exposure() {
  Count(-1);
  for (const auto& [storage, index] : exposed_) {
    const Loan::Use& use = loan_.uses()[index];
    if (use.address != nullptr) Conceal(*storage.unsafeGetStorageImpl(), *use.paged);
  }
}

void Exposure::Count(ptrdiff_t sign) {
  for (const Lease& lease : loan_.leases()) {
    lease.unit().members().front().contents->pager().AddExposed(
        sign * static_cast<ptrdiff_t>(lease.unit().footprint()));
  }
}

}  // namespace tidegate::pytorch
