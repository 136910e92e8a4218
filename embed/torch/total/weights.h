// Tells a total which storages are a model's weights, and what kind the others are. Thread-safe.

#ifndef TIDEGATE_EMBED_TORCH_TOTAL_WEIGHTS_H_
#define TIDEGATE_EMBED_TORCH_TOTAL_WEIGHTS_H_

#include <c10/core/StorageImpl.h>

#include <memory>
#include <string>

#include "tidegate/torch/total/total.h"

namespace tidegate::pytorch::total {

// These two return false if the storage's memory is not from the pool. A weight keeps its kind.
bool Classify(Total& total, c10::StorageImpl& storage, Kind kind);
// One that is `kept` stays on the device for as long as it is the model's.
bool TakeWeight(Total& total, c10::StorageImpl& storage, const std::string& name,
                const std::shared_ptr<Model>& model, bool kept);
// Makes the model's weights ordinary buffers.
void ReleaseWeights(Total& total, const Model& model);

// Whether it is a weight, and the total may have to evict.
bool IsWeightShortOfRoom(Total& total, c10::StorageImpl& storage);
// Evicts all of the model's weights that can move.
void Park(Total& total, Model& model);

}  // namespace tidegate::pytorch::total

#endif  // TIDEGATE_EMBED_TORCH_TOTAL_WEIGHTS_H_
