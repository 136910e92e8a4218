#include "tidegate/torch/total/refusals.h"

#include <algorithm>
#include <cmath>
#include <mutex>

#include "tidegate/torch/total/operation.h"

namespace tidegate::pytorch::total {
namespace {

std::string InMib(size_t bytes) {
  return c10::str(std::ceil(static_cast<double>(bytes) * 10 / (1 << 20)) / 10, " MiB");
}

}  // namespace

std::string ExplainTotal(Total& total, size_t size) {
  if (total.room().limit() == kNoLimit) return tg_last_error();
  const Operation* const operation = Operation::current();
  const size_t results = operation != nullptr ? operation->BytesStillToMake() : 0;
  const std::scoped_lock lock(total.lock());
  total.room().Recount();
  // Each of the operator's tensors may lie across the edges of two granules, and so may the rest.
  const size_t tensors = operation != nullptr ? operation->CountTensors() : 0;
  const size_t missing = operation != nullptr ? operation->BytesAway() : 0;
  const size_t more = missing > 0 ? missing + results : std::max(size, results);
  const size_t fixed = total.room().used() - total.room().Evictable();
  const size_t granule = total.room().granule();
  size_t smallest = (fixed + more) / granule * granule + (tensors + 3) * granule;
  tg_memory_stats pool = {.struct_size = sizeof(pool)};
  if (smallest <= total.room().limit() &&
      tg_pool_stats(total.swapper().runtime(), -1, &pool) == TG_OK) {
    if (pool.reserved + more + 2 * granule < total.room().limit())
      return c10::str("the device has less room than the total of ",
                      InMib(total.room().limit() + total.outside()),
                      ", because something else uses it. Lower total_budget.");
    // Small tensors are scattered over more granules than they fill.
    smallest =
        std::max(pool.reserved + more, total.room().limit()) / granule * granule + 2 * granule;
  }
  smallest += total.outside();
  return c10::str(
      "the total of ", InMib(total.room().limit() + total.outside()), " is too small for ",
      operation != nullptr ? operation->name() : "this allocation",
      ": its own tensors, and those that cannot move, take ", InMib(fixed + more + total.outside()),
      ". The smallest total that works for it is ", InMib(smallest), " (", smallest,
      " bytes). Raise total_budget, or use a smaller batch.");
}

std::string ExplainBudget(const Model& model, const Buffer& weight) {
  const size_t needed = model.resident + Operation::BytesAwayOf(model, weight);
  return c10::str("budget ", InMib(model.budget), " is too small for the weights of ",
                  Operation::NameOfCurrent(), ". The smallest budget that works for it is ",
                  InMib(needed), " (", needed, " bytes). Raise the budget.");
}

}  // namespace tidegate::pytorch::total
