#include "tidegate/offload/offload_module.h"

#include <memory>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/internal/module/binding.h"
#include "tidegate/offload/internal/module/module_access.h"
#include "tidegate/offload/internal/module/sources.h"

namespace tidegate {
namespace {

using internal::Binding;
using internal::Match;
using internal::ModuleAccess;
using internal::ParameterState;

using Storages = absl::flat_hash_map<const ParameterState*, StorageId>;

// If the provider had no source for the parameter, falls back on its value on the device, and then
// on the source that it was last loaded from.
absl::Status ChooseSource(Match& match, const Stream& stream) {
  const ParameterState& state = *match.state;
  if (state.binding != nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat(internal::Quote(state.name), " is offloaded already"));
  }
  if (match.source) return absl::OkStatus();
  match.source = state.source;
  if (!state.tensor.is_set()) return absl::OkStatus();
  TG_ASSIGN_OR_RETURN(HostTensor value, state.tensor.Value(stream));
  match.source.emplace(std::move(value));
  return absl::OkStatus();
}

// The first of `modules` is the root, and each comes after its parent.
std::vector<ModuleOutline> Outline(const std::vector<Module*>& modules, const Storages& storages) {
  std::vector<ModuleOutline> outlines;
  absl::flat_hash_map<const Module*, size_t> places;
  for (const Module* module : modules) {
    ModuleOutline outline{.name = module->FullName(), .entry_points = module->entry_points()};
    if (!outlines.empty()) outline.parent = places.at(module->parent());
    for (const NamedParameter& own : ModuleAccess::Own(*module)) {
      const ParameterState& state = ParameterState::Of(own.parameter);
      const auto storage = storages.find(&state);
      if (storage == storages.end()) continue;
      (state.is_buffer ? outline.buffers : outline.parameters).push_back(storage->second);
    }
    places[module] = outlines.size();
    outlines.push_back(std::move(outline));
  }
  return outlines;
}

}  // namespace

absl::StatusOr<Offloader> Offload(Module& root, const TensorProvider& provider, Runtime& runtime,
                                  const Stream& stream, const OffloadModuleOptions& options) {
  TG_ASSIGN_OR_RETURN(std::vector<Match> matches,
                      internal::MatchSources(root, provider, options.load));
  TG_ASSIGN_OR_RETURN(Offloader offloader, Offloader::Create(runtime, options.offload));
  TG_ASSIGN_OR_RETURN(const TensorContext tensors, runtime.tensors());
  const auto binding = std::make_shared<Binding>(runtime.shared_sync(), tensors, offloader);

  Storages storages;
  for (Match& match : matches) {
    TG_RETURN_IF_ERROR(ChooseSource(match, stream));
    if (!match.source) continue;
    TG_ASSIGN_OR_RETURN(storages[match.state], binding->AddStorage(*match.state, *match.source));
  }
  std::vector<Module*> modules;
  root.ForEach([&](Module& module) { modules.push_back(&module); });
  TG_ASSIGN_OR_RETURN(
      const std::vector<FoundUnit> units,
      FindUnits(Outline(modules, storages), binding->sizes(), options.unit_threshold));
  std::vector<UnitId> ids;
  for (const FoundUnit& found : units) {
    TG_ASSIGN_OR_RETURN(const UnitId id, binding->AddUnit(found.unit));
    ids.push_back(id);
  }
  TG_RETURN_IF_ERROR(offloader.plan().status());

  // Nothing fails from here on.
  for (Module* module : modules) ModuleAccess::Bind(*module, binding, module == &root);
  for (size_t unit = 0; unit < units.size(); ++unit) {
    for (const size_t place : units[unit].modules)
      ModuleAccess::SetUnit(*modules[place], ids[unit], units[unit].whole);
  }
  for (const Match& match : matches) {
    match.state->binding = binding;
    if (match.source) Binding::Attach(*match.state, storages.at(match.state), *match.source);
  }
  return offloader;
}

}  // namespace tidegate
