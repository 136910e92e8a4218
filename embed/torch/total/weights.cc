#include "tidegate/torch/total/weights.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/total/deferred_work.h"
#include "tidegate/torch/total/operation.h"

namespace tidegate::pytorch::total {

bool Classify(Total& total, c10::StorageImpl& storage, Kind kind) {
  const std::scoped_lock lock(total.lock());
  const std::shared_ptr<Buffer> buffer = total.Find(storage);
  if (buffer != nullptr && buffer->model == nullptr && buffer->kind != kind)
    total.swapper().Classify(*buffer, kind, nullptr);
  if (buffer != nullptr) total.room().List(*buffer);
  return buffer != nullptr;
}

bool TakeWeight(Total& total, c10::StorageImpl& storage, const std::string& name,
                const std::shared_ptr<Model>& model, bool kept) {
  const std::scoped_lock lock(total.lock());
  std::shared_ptr<Buffer> buffer = total.Find(storage);
  if (buffer == nullptr && storage.nbytes() < kSmallestMovable)
    buffer = total.swapper().AddSmall(storage);
  if (buffer == nullptr) return false;
  if (buffer->model == nullptr) {
    total.room().Unlist(*buffer);
    ++buffer->pins;
    const auto unpin = c10::make_scope_exit([&] { --buffer->pins; });
    if (buffer->block)
      total.room().ShrinkTo(model->budget - std::min(model->budget, buffer->size), model.get());
    buffer->name = name;
    buffer->trail.weight = buffer->id;
    total.swapper().Classify(*buffer, Kind::kWeights, model);
  }
  total.room().List(*buffer);
  if (!kept || buffer->kept) return true;
  buffer->home_lent_until = 0;
  Operation operation("offload()", /*op=*/0);
  operation.Add(storage, Access::kWrite);
  operation.Begin();
  ++buffer->pins;
  buffer->kept = true;
  operation.End();
  return true;
}

bool IsWeightShortOfRoom(Total& total, c10::StorageImpl& storage) {
  const std::scoped_lock lock(total.lock());
  const std::shared_ptr<Buffer> buffer = total.swapper().Find(storage, /*attach=*/false);
  return total.room().planning() && buffer != nullptr && buffer->model != nullptr;
}

void Park(Total& total, Model& model) {
  DeferredWork::RunAll(total);
  const std::scoped_lock lock(total.lock());
  total.holds().EndStepLoans();
  total.room().ShrinkTo(0, &model);
  Check(tg_pool_trim(total.swapper().runtime(), -1, nullptr));
}

void ReleaseWeights(Total& total, const Model& model) {
  const std::scoped_lock lock(total.lock());
  for (const auto& buffers : {total.swapper().Residents(), total.swapper().Absentees()}) {
    for (const std::shared_ptr<Buffer>& buffer : buffers) {
      if (buffer->model.get() != &model) continue;
      total.swapper().Classify(*buffer, Kind::kOther, nullptr);
      buffer->pins -= std::exchange(buffer->kept, false) ? 1 : 0;
      total.room().List(*buffer);
    }
  }
}

}  // namespace tidegate::pytorch::total
