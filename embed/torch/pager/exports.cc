#include "tidegate/torch/pager/exports.h"

#include <memory>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/derived.h"
#include "tidegate/torch/pager/exposure.h"
#include "tidegate/torch/pager/handle.h"
#include "tidegate/torch/pager/interception.h"
#include "tidegate/torch/pager/kernels.h"
#include "tidegate/torch/pager/scratch.h"
#include "tidegate/torch/pager/storage_link.h"

using namespace tidegate::pytorch;  // NOLINT(google-*)

namespace {

const std::shared_ptr<Pager>& PagerIn(c10::StorageImpl* handle) {
  return OwnedBy<std::shared_ptr<Pager>>(handle);
}

c10::Storage Share(c10::StorageImpl* storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
}

PagedStorage& PagedIn(c10::StorageImpl* storage) {
  const auto* const paged = FindPaged(storage);
  TORCH_CHECK(paged != nullptr, "the storage is not paged");
  return **paged;
}

}  // namespace

tg_status tg_pytorch_failed_status() { return failed_status; }

const char* tg_pytorch_pager_open(c10::StorageImpl* handle,
                                  const tg_pytorch_pager_options* options) {
  return MessageOfFailure([=] {
    const auto close_runtime = [owned = options->owns_runtime != 0](tg_runtime* runtime) {
      if (owned) tg_runtime_close(runtime);
    };
    std::shared_ptr<tg_runtime> runtime(options->runtime, close_runtime);
    tg_homes* homes = nullptr;
    Check(options->outer_homes != nullptr
              ? tg_homes_open_within(options->outer_homes, options->host_limit, options->spill_dir,
                                     &homes)
              : tg_homes_open(options->host_limit, options->spill_dir, &homes));
    const c10::Device device =
        options->device < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, options->device);
    Own(handle, std::make_unique<std::shared_ptr<Pager>>(
                    std::make_shared<Pager>(Pager::Setup{.device = device,
                                                         .runtime = std::move(runtime),
                                                         .homes = {homes, tg_homes_close},
                                                         .current_stream = options->current_stream,
                                                         .budget = options->budget,
                                                         .granule = options->granule,
                                                         .pinned_limit = options->pinned_limit})));
    InterceptOperators();
  });
}

const char* tg_pytorch_pager_parts_of(c10::StorageImpl* handle, tg_pytorch_pager_parts* parts) {
  return MessageOfFailure([=] {
    const Pager& pager = *PagerIn(handle);
    const std::shared_ptr<Pager> scratch = pager.ScratchPagerIfAny();
    *parts = {pager.homes(), pager.offloader(), scratch ? scratch->offloader() : nullptr};
  });
}

const char* tg_pytorch_pager_set_budget(c10::StorageImpl* handle, uint64_t budget) {
  return MessageOfFailure([=] { PagerIn(handle)->SetBudget(budget); });
}

const char* tg_pytorch_pager_add_unit(c10::StorageImpl* handle, const char* name,
                                      c10::StorageImpl* const* storages, size_t count,
                                      int32_t on_demand) {
  return MessageOfFailure([=] {
    Members members;
    for (c10::StorageImpl* storage : std::span(storages, count))
      members.push_back({PagedIn(storage).contents()});
    PagerIn(handle)->units().Add(members, name, on_demand != 0);
  });
}

const char* tg_pytorch_pager_park(c10::StorageImpl* handle) {
  return MessageOfFailure([=] {
    Pager& pager = *PagerIn(handle);
    pager.recent_homes().PutAllAway();
    Check(tg_offloader_park(pager.offloader()));
    if (const auto scratch = pager.ScratchPagerIfAny())
      Check(tg_offloader_park(scratch->offloader()));
  });
}

const char* tg_pytorch_pager_prefetch(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                                      size_t count) {
  return MessageOfFailure([=] {
    Pager& pager = *PagerIn(handle);
    for (c10::StorageImpl* storage : std::span(storages, count)) {
      const auto* const paged = FindPaged(storage);
      const auto unit = paged != nullptr ? pager.units().Find({{(*paged)->contents()}}) : nullptr;
      if (unit != nullptr) Check(tg_offloader_prefetch(pager.offloader(), unit->id()));
    }
  });
}

const char* tg_pytorch_pager_retire(c10::StorageImpl* handle) {
  return MessageOfFailure([=] { PagerIn(handle)->Retire(); });
}

const char* tg_pytorch_begin_call(c10::StorageImpl* handle, int32_t ends_pass) {
  return MessageOfFailure([=] {
    Pager& pager = *PagerIn(handle);
    InterceptOperators();
    // What an optimizer has written must be taken before any of it is loaded ahead.
    pager.recent_homes().PutAllAway();
    if (ends_pass != 0) Check(tg_offloader_end_pass(pager.offloader()));
    in_model_call = true;
    in_optimizer_step = false;
  });
}

const char* tg_pytorch_end_call(c10::StorageImpl* handle, int32_t nested, uint64_t* shortfall) {
  return MessageOfFailure([=] {
    *shortfall = PagerIn(handle)->TakeShortfall();
    in_model_call = nested != 0;
    if (nested == 0) DerivedStorages::Get().EndCall();
  });
}

int32_t tg_pytorch_is_unchanged_copy(c10::StorageImpl* storage) {
  return DerivedStorages::Get().IsUnchanged(storage) ? 1 : 0;
}

void tg_pytorch_note_address_taken(c10::StorageImpl* storage) {
  if (DerivedStorages::any()) DerivedStorages::Get().Forget(storage);
}

void tg_pytorch_note_optimizer_step(int32_t begins) { in_optimizer_step = begins != 0; }

uint64_t tg_pytorch_pager_weights_lost(c10::StorageImpl* handle) {
  return PagerIn(handle)->weights_lost();
}

int32_t tg_pytorch_kind_of(c10::StorageImpl* handle, c10::StorageImpl* storage) {
  const auto* const paged = FindPaged(storage);
  if (paged == nullptr) return TG_PYTORCH_ORDINARY;
  const std::shared_ptr<Pager>& pager = (*paged)->pager();
  if ((*paged)->kind() == PagedStorage::Kind::kScratch || pager->retired())
    return TG_PYTORCH_SCRATCH;
  return handle != nullptr && pager == PagerIn(handle) ? TG_PYTORCH_WEIGHT
                                                       : TG_PYTORCH_FOREIGN_WEIGHT;
}

const char* tg_pytorch_number_of(c10::StorageImpl* storage, tg_storage* number) {
  return MessageOfFailure([=] { *number = PagedIn(storage).contents()->id().value(); });
}

const char* tg_pytorch_new_weight(c10::StorageImpl* handle, c10::StorageImpl* storage,
                                  const char* name, const tg_home_info* home) {
  return MessageOfFailure([=] {
    const std::shared_ptr<Pager>& pager = PagerIn(handle);
    // A GPU cannot write to a home that maps a file. One that the offloader reads itself moves.
    auto contents =
        home->path != nullptr && !pager->on_host()
            ? std::make_shared<Contents>(pager, name, home->size, home->path, home->offset)
            : std::make_shared<Contents>(pager, name, *home);
    Link(*storage,
         std::make_shared<PagedStorage>(pager, PagedStorage::Kind::kWeight, std::move(contents)));
  });
}

const char* tg_pytorch_divide_weight(c10::StorageImpl* storage, uint64_t slice_size, int32_t routed,
                                     int32_t is_table) {
  return MessageOfFailure([=] { PagedIn(storage).Divide(slice_size, routed != 0, is_table != 0); });
}

const char* tg_pytorch_new_scratch(c10::StorageImpl* beside, c10::StorageImpl* storage,
                                   c10::StorageImpl* source, uint64_t size) {
  return MessageOfFailure([=] {
    const std::shared_ptr<Pager> pager =
        FindPaged(beside) ? PagedIn(beside).pager() : PagerIn(beside);
    const c10::Storage made =
        source != nullptr ? ScratchCopy(pager, Share(source)) : NewScratch(pager, size, nullptr);
    if (source == nullptr && !pager->on_host()) BytesOf(made).zero_();
    Link(*storage, *FindPaged(made.unsafeGetStorageImpl()));
  });
}

const char* tg_pytorch_swap_memory(c10::StorageImpl* first, c10::StorageImpl* second) {
  return MessageOfFailure([=] { SwapMemory(*first, *second); });
}

const char* tg_pytorch_bring_back(c10::StorageImpl* storage) {
  return MessageOfFailure([=] { BringBack(Share(storage)); });
}

const char* tg_pytorch_expose(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                              size_t count, size_t written) {
  return MessageOfFailure(
      [=] { Own(handle, std::make_unique<Exposure>(std::span(storages, count), written)); });
}

const char* tg_pytorch_export_home(c10::StorageImpl* storage, void** address) {
  return MessageOfFailure([=] { *address = PagedIn(storage).ExportHome(); });
}
