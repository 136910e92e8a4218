// What the C interface knows of models: their checkpoints, and how they divide into units.

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/embed/internal/boundary.h"
#include "tidegate/embed/internal/handle_table.h"
#include "tidegate/offload/checkpoint.h"
#include "tidegate/offload/units.h"

using namespace tidegate;            // NOLINT(google-build-using-namespace)
using namespace tidegate::internal;  // NOLINT(google-build-using-namespace)

namespace {

struct CheckpointHandle {
  static constexpr const char* kKind = "checkpoint";

  Checkpoint checkpoint;
};

constinit HandleTable<tg_checkpoint, CheckpointHandle, 'C', 1 << 12> checkpoints;

absl::StatusOr<ModuleOutline> OutlineOf(const tg_module& module, size_t index) {
  ModuleOutline outline = {.name = absl::StrCat("number ", index)};
  if (module.parent != -1) outline.parent = module.parent;
  TG_RETURN_IF_ERROR(CheckConstant(static_cast<int32_t>(module.entry_points),
                                   TG_CALLED_BY_ENCODE_AND_DECODE, "entry_points"));
  outline.entry_points = static_cast<EntryPoints>(module.entry_points);
  TG_ASSIGN_OR_RETURN(const auto storages,
                      SpanOf(module.storages, module.storage_count, "an array of storages"));
  for (const uint32_t storage : storages) outline.parameters.push_back(StorageId{storage});
  return outline;
}

}  // namespace

tg_status tg_checkpoint_open(const char* path, tg_checkpoint** checkpoint) {
  return Guard(checkpoint, [=]() -> absl::StatusOr<tg_checkpoint*> {
    TG_RETURN_IF_ERROR(NotNull(path, "the path"));
    TG_ASSIGN_OR_RETURN(Checkpoint opened, Checkpoint::Open(path));
    return checkpoints.Add(std::make_unique<CheckpointHandle>(CheckpointHandle{std::move(opened)}));
  });
}

tg_status tg_checkpoint_close(tg_checkpoint* checkpoint) {
  return Guard([=] { return checkpoints.Close(checkpoint); });
}

tg_status tg_checkpoint_count(tg_checkpoint* checkpoint, uint64_t* count) {
  return Guard(count, [=]() -> absl::StatusOr<uint64_t> {
    TG_ASSIGN_OR_RETURN(const CheckpointHandle* const handle, checkpoints.Find(checkpoint));
    return handle->checkpoint.tensors().size();
  });
}

tg_status tg_checkpoint_tensor(tg_checkpoint* checkpoint, uint64_t index,
                               tg_checkpoint_entry* entry) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const CheckpointHandle* const handle, checkpoints.Find(checkpoint));
    const std::span<const TensorInfo> tensors = handle->checkpoint.tensors();
    if (index >= tensors.size()) {
      return absl::OutOfRangeError(
          absl::StrCat("there is no tensor ", index, ": the checkpoint has ", tensors.size()));
    }
    const TensorInfo& tensor = tensors[index];
    return WriteStruct(
        tg_checkpoint_entry{0, tensor.name.c_str(),
                            tensor.type_name().data(),  // NOLINT(*-stringview-data-usage)
                            tensor.shape.data(), tensor.shape.size(),
                            tensor.data.file->path.c_str(), tensor.data.offset,
                            tensor.data.length.count()},
        entry, "tg_checkpoint_entry");
  });
}

tg_status tg_find_units(const tg_module* modules, size_t count, const uint64_t* sizes,
                        size_t size_count, uint64_t split_above, int64_t* leaders) {
  return Guard([=]() -> absl::Status {
    TG_ASSIGN_OR_RETURN(const auto given, SpanOf(modules, count, "the array of modules"));
    TG_ASSIGN_OR_RETURN(const auto counts, SpanOf(sizes, size_count, "the array of sizes"));
    TG_ASSIGN_OR_RETURN(const auto found, SpanOf(leaders, count, "the array for the leaders"));
    std::vector<ModuleOutline> outlines(count);
    for (size_t index = 0; index < count; ++index) {
      TG_ASSIGN_OR_RETURN(outlines[index], OutlineOf(given[index], index));
    }
    const std::vector<Bytes> storages(counts.begin(), counts.end());
    TG_ASSIGN_OR_RETURN(
        const std::vector<FoundUnit> units,
        FindUnits(outlines, storages,
                  split_above != 0 ? std::optional(Bytes(split_above)) : std::nullopt));
    std::ranges::fill(found, -1);
    for (const FoundUnit& unit : units) {
      for (const size_t index : unit.modules) found[index] = static_cast<int64_t>(unit.modules[0]);
    }
    return absl::OkStatus();
  });
}
