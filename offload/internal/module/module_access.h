// Access to a Module's private state, for the code that loads, offloads and debugs modules.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_MODULE_ACCESS_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_MODULE_ACCESS_H_

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tidegate/offload/module.h"

namespace tidegate::internal {

// The tensors that one DebugContext has collected.
struct Captures {
  std::map<std::string, std::vector<HostTensor>, std::less<>> by_name;
};

inline std::string JoinNames(std::string_view first, std::string_view second) {
  return absl::StrCat(first, first.empty() || second.empty() ? "" : ".", second);
}

struct ModuleAccess {
  // Returns the module's own parameters and then its own buffers, under their short names. Those of
  // its children are not included.
  static std::vector<NamedParameter> Own(const Module& module) {
    std::vector<NamedParameter> own = module.parameters_;
    own.insert(own.end(), module.buffers_.begin(), module.buffers_.end());
    return own;
  }

  static bool CastsHalves(const Module& module) {
    return Inherited(&module, &Module::cast_halves_).value_or(true);
  }
  static bool LoadsLazily(const Module& module) {
    return Inherited(&module, &Module::lazy_loading_).value_or(false);
  }

  static void Bind(Module& module, std::shared_ptr<Binding> binding, bool is_root) {
    module.binding_ = std::move(binding);
    module.ends_pass_ = is_root;
  }
  static void SetUnit(Module& module, UnitId unit, bool whole) {
    module.unit_ = unit;
    module.in_whole_unit_ = whole;
  }

 private:
  // Returns the setting of the module or, if that is unset, of its nearest ancestor that has one.
  static std::optional<bool> Inherited(const Module* module,
                                       std::optional<bool> Module::* setting) {
    while (module->parent_ != nullptr && !(module->*setting)) module = module->parent_;
    return module->*setting;
  }
};

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_MODULE_ACCESS_H_
