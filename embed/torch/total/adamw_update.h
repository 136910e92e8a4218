// Tidegate's AdamW under a total.
//
// When memory is short, a weight's update waits until the weight is next used. Its state then
// passes through the device beside the next forward pass, and the weight is loaded only once. State
// that is too large to be there whole passes through in slices.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_ADAMW_UPDATE_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_ADAMW_UPDATE_H_

#include <c10/core/Storage.h>

#include <array>
#include <cstddef>
#include <span>

#include "tidegate/tidegate.h"
#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

// The update of one contiguous fp32 tensor.
struct TensorUpdate {
  // Its addresses are not used.
  tg_adamw_update settings;
  // The weights, the gradient and the two moments: their storages, and their offsets in bytes.
  std::array<c10::StorageImpl*, 4> storages;
  std::array<size_t, 4> offsets;
  // The count of its steps, an fp32 value on the CPU, which gets that of the settings.
  float* step;
};

// An update counts as made once its step is set, though it may still be deferred, even after an
// error. With `may_defer` false none is left deferred if all goes well. The optimizer must stay
// open.
void UpdateWithAdamW(Total& total, tg_adamw* adamw, std::span<const TensorUpdate> updates,
                     bool may_defer);

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_ADAMW_UPDATE_H_
