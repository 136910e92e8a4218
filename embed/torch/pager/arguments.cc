#include "tidegate/torch/pager/arguments.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "tidegate/torch/errors.h"
#include "tidegate/torch/pager/storage_link.h"

namespace tidegate::pytorch {
namespace {

// These update their running statistics, and their schemas do not say so.
constexpr std::array<std::string_view, 6> kUpdateStatistics = {
    "aten::native_batch_norm",       "aten::cudnn_batch_norm",
    "aten::miopen_batch_norm",       "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats", "aten::batch_norm_gather_stats_with_counts"};

}  // namespace

void CheckHomes(std::span<const c10::IValue> values) {
  for (const c10::IValue& value : values) {
    ForEachTensor(value, [](const at::Tensor& tensor) {
      c10::StorageImpl* const storage =
          tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
      if (storage != nullptr) Check(tg_home_check(storage->_mutable_data_ptr_no_checks().get()));
    });
  }
}

bool AnyPaged(std::span<const c10::IValue> values) {
  bool any = false;
  for (const c10::IValue& value : values)
    ForEachTensor(value, [&](const at::Tensor& tensor) { any = any || FindPaged(tensor); });
  return any;
}

bool Writes(const Call& call, size_t argument) {
  const c10::FunctionSchema& schema = call.op.schema();
  const c10::Argument& declared = schema.arguments()[argument];
  if (const c10::AliasInfo* const alias = declared.alias_info()) {
    return alias->isWrite() ||
           std::ranges::any_of(alias->containedTypes(), &c10::AliasInfo::isWrite);
  }
  // cuDNN's RNNs keep their generator in it.
  if (declared.name() == "dropout_state") return true;
  if (!declared.name().starts_with("running_") ||
      std::ranges::find(kUpdateStatistics, schema.name()) == kUpdateStatistics.end())
    return false;
  const std::optional<int> training = schema.argumentIndexWithName("training");
  return !training || call.arguments()[*training].toBool();
}

}  // namespace tidegate::pytorch
