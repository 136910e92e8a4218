// A total's functions for Python, in the manner of pager/exports.h.
//
// A `total` is the result of tg_pytorch_total_open(). A `member` is a handle that stands for one
// offloaded model. Functions that take only a storage do nothing unless its device has
// had a total.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_EXPORTS_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_EXPORTS_H_

#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <cstdint>

#include "tidegate/tidegate.h"
#include "tidegate/torch/supply.h"
#include "tidegate/torch/total/adamw_update.h"
#include "tidegate/torch/total/total.h"

#pragma GCC visibility push(default)
extern "C" {

using tg_pytorch_total = tidegate::pytorch::total::Total;

// --- A total. `device` is a GPU's index, or -1 for the CPU.

const char* tg_pytorch_total_open(int32_t device, tidegate::pytorch::Supply* supply,
                                  tg_runtime* runtime, tg_pytorch_total** total);
// Gives it a swap space to close, for new homes. Up to `cache_limit` of that caches checkpoints.
const char* tg_pytorch_total_set_space(tg_pytorch_total* total, tg_swap* space,
                                       uint64_t cache_limit);
const char* tg_pytorch_total_set_limit(tg_pytorch_total* total, uint64_t limit, uint64_t plan_above,
                                       uint64_t outside);
int32_t tg_pytorch_total_members(tg_pytorch_total* total);
const char* tg_pytorch_total_figures(tg_pytorch_total* total, tg_pytorch_total::Figures* figures);
const char* tg_pytorch_total_end_step(tg_pytorch_total* total);
// Runs all work that has been deferred.
const char* tg_pytorch_total_settle(tg_pytorch_total* total);
const char* tg_pytorch_total_dissolve(tg_pytorch_total* total);
// Takes a value of total::Phase for the calling thread, and returns the one before.
int32_t tg_pytorch_total_enter_phase(int32_t phase);
// Says that a model's call begins.
const char* tg_pytorch_total_begin_call(tg_pytorch_total* total);
int32_t tg_pytorch_total_is_planning(tg_pytorch_total* total);

// --- A model. A `budget` of zero means none, and so does a `budget_after`, which is the pool's
// once the last member is gone.

const char* tg_pytorch_total_join(tg_pytorch_total* total, c10::StorageImpl* member,
                                  uint64_t budget, uint64_t budget_after);
// The bytes of its weights on the device: now, and at most.
const char* tg_pytorch_total_weight_bytes(c10::StorageImpl* member, uint64_t* now, uint64_t* peak);
const char* tg_pytorch_total_park(c10::StorageImpl* member);
// `taken` is false if the storage's memory is not from the pool. A `kept` weight never moves.
const char* tg_pytorch_total_take_weight(c10::StorageImpl* member, c10::StorageImpl* storage,
                                         const char* name, int32_t kept, int32_t* taken);
// Gives an empty storage a part of a checkpoint for its contents.
const char* tg_pytorch_total_new_weight(tg_pytorch_total* total, c10::StorageImpl* storage,
                                        const char* name, const tg_home_info* home);

// --- Storages

// Takes a value of total::Kind. Returns false if the storage could move, but is not in the pool.
int32_t tg_pytorch_total_classify(c10::StorageImpl* storage, int32_t kind);
// 0 if it is no buffer, 1 if it is on the device, and 2 if it is away or has work deferred on it.
int32_t tg_pytorch_total_whereabouts(c10::StorageImpl* storage);
// Gives two numbers, as total::VersionOf() does.
const char* tg_pytorch_total_version(c10::StorageImpl* storage, uint64_t* version);
// Takes a value of total::LoanTerm. The address is null if the storage is no buffer.
const char* tg_pytorch_total_lend(c10::StorageImpl* storage, int32_t term, void** address);
// Keeps the storages on the device while the handle lives. The first `written` may be written.
// With `as_alias` the handle also becomes a second storage over the first one's memory.
const char* tg_pytorch_total_pin(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                                 size_t count, size_t written, int32_t as_alias);
const char* tg_pytorch_total_adamw(tg_pytorch_total* total, tg_adamw* adamw,
                                   const tidegate::pytorch::total::TensorUpdate* updates,
                                   size_t count, int32_t may_defer);

}  // extern "C"
#pragma GCC visibility pop

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_EXPORTS_H_
