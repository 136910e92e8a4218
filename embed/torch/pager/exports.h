// The pager's functions for Python. Those that can fail return null or a message, as in
// extension.h.
//
// A `storage` is a c10::StorageImpl. A `handle` is an empty one that is given a pager or an
// exposure to own, as handle.h says.

#ifndef TIDEGATE_EMBED_TORCH_PAGER_EXPORTS_H_
#define TIDEGATE_EMBED_TORCH_PAGER_EXPORTS_H_

#include <c10/core/StorageImpl.h>

#include <cstddef>
#include <cstdint>

#include "tidegate/tidegate.h"
#include "tidegate/torch/pager/pager.h"

#pragma GCC visibility push(default)
extern "C" {

struct tg_pytorch_pager_options {
  tg_runtime* runtime;
  // Nonzero if the pager is to close the runtime.
  int32_t owns_runtime;
  // The GPU's index, or -1 for the CPU.
  int32_t device;
  tidegate::pytorch::CurrentStreamFunction current_stream;
  uint64_t budget;
  uint64_t granule;
  uint64_t pinned_limit;
  // As for tg_homes_open_within(). `outer_homes` may be null.
  tg_homes* outer_homes;
  uint64_t host_limit;
  const char* spill_dir;
};

// For the C interface's own functions. They are valid while the handle is.
struct tg_pytorch_pager_parts {
  tg_homes* homes;
  tg_offloader* weights;
  // Null until there is one.
  tg_offloader* scratch;
};

enum { TG_PYTORCH_ORDINARY = 0, TG_PYTORCH_WEIGHT, TG_PYTORCH_SCRATCH, TG_PYTORCH_FOREIGN_WEIGHT };

// The status of the C interface behind the last message, or TG_OK if there was none.
tg_status tg_pytorch_failed_status();

// --- A pager

const char* tg_pytorch_pager_open(c10::StorageImpl* handle,
                                  const tg_pytorch_pager_options* options);
const char* tg_pytorch_pager_parts_of(c10::StorageImpl* handle, tg_pytorch_pager_parts* parts);
const char* tg_pytorch_pager_set_budget(c10::StorageImpl* handle, uint64_t budget);
// Declares weights that move as one. `on_demand` is nonzero if the data decides whether they are
// used.
const char* tg_pytorch_pager_add_unit(c10::StorageImpl* handle, const char* name,
                                      c10::StorageImpl* const* storages, size_t count,
                                      int32_t on_demand);
// How many of its weights have died, or have been given other memory, so far.
uint64_t tg_pytorch_pager_weights_lost(c10::StorageImpl* handle);
// Says that the units of these weights are needed next, in this order. It passes over a storage
// that is no longer one of the pager's weights.
const char* tg_pytorch_pager_prefetch(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                                      size_t count);
// Gives all of its memory back, on the device and where homes were touched.
const char* tg_pytorch_pager_park(c10::StorageImpl* handle);
// Says that the model is no longer offloaded. Storages that are still paged keep working.
const char* tg_pytorch_pager_retire(c10::StorageImpl* handle);

// --- A model's call, on the calling thread

const char* tg_pytorch_begin_call(c10::StorageImpl* handle, int32_t ends_pass);
// `nested` says that another model's call goes on. `shortfall` gets the budget that the pager
// turned out to need, or 0 if it had enough.
const char* tg_pytorch_end_call(c10::StorageImpl* handle, int32_t nested, uint64_t* shortfall);
// Whether this call has computed the storage from weights, and has not changed it since.
int32_t tg_pytorch_is_unchanged_copy(c10::StorageImpl* storage);
// Says that code outside the dispatcher has the storage's address, so a call must not move it.
void tg_pytorch_note_address_taken(c10::StorageImpl* storage);
void tg_pytorch_note_optimizer_step(int32_t begins);

// --- Storages

// One of the constants above. A weight is foreign if it is another offloaded model's, and counts
// as scratch if that model's handle was removed. `handle` may be null.
int32_t tg_pytorch_kind_of(c10::StorageImpl* handle, c10::StorageImpl* storage);
// A weight's number in its offloader.
const char* tg_pytorch_number_of(c10::StorageImpl* storage, tg_storage* number);

// Makes an empty storage a weight with this home.
const char* tg_pytorch_new_weight(c10::StorageImpl* handle, c10::StorageImpl* storage,
                                  const char* name, const tg_home_info* home);
// Says how operators may take a weight in pieces. PagedStorage::Divide() has the details.
const char* tg_pytorch_divide_weight(c10::StorageImpl* storage, uint64_t slice_size, int32_t routed,
                                     int32_t is_table);
// Makes an empty storage a scratch one. `beside` is the pager's handle, or a storage of that pager.
// It is a copy of `source`, or if that is null, `size` zeros.
const char* tg_pytorch_new_scratch(c10::StorageImpl* beside, c10::StorageImpl* storage,
                                   c10::StorageImpl* source, uint64_t size);
const char* tg_pytorch_swap_memory(c10::StorageImpl* first, c10::StorageImpl* second);
// Gives a paged storage ordinary memory with its contents.
const char* tg_pytorch_bring_back(c10::StorageImpl* storage);

// Makes the storages' data pointers valid while the handle lives. The first `written` may be
// written.
const char* tg_pytorch_expose(c10::StorageImpl* handle, c10::StorageImpl* const* storages,
                              size_t count, size_t written);
// Gives the host address of a paged storage's current contents.
const char* tg_pytorch_export_home(c10::StorageImpl* storage, void** address);

}  // extern "C"
#pragma GCC visibility pop

#endif  // TIDEGATE_EMBED_TORCH_PAGER_EXPORTS_H_
