#include "tidegate/torch/pager/exposure.h"

#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {

Exposure::Exposure(std::span<c10::StorageImpl* const> storages, size_t written) {
  for (size_t i = 0; i < storages.size(); ++i) {
    const auto* const paged = FindPaged(storages[i]);
    if (paged == nullptr) continue;
    exposed_.push_back({c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storages[i]),
                        loan_.Add(*paged, i < written)});
  }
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
