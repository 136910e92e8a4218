// A node in a model's tree: it owns its children, and names its parameters and buffers.
//
//   class Linear : public Module {
//    public:
//     absl::Status Forward(const Tensor& x, const Stream& stream) const {
//       TG_ASSIGN_OR_RETURN(const Call call, Enter(stream));
//       TG_ASSIGN_OR_RETURN(const Tensor weight, weight_.Get(stream));
//       ...
//     }
//    private:
//     Parameter weight_ = AddParameter("weight", {Dtype::kBf16, {4096, 4096}});
//   };
//
// Give it values with Load() in module_io.h, or with Offload() in offload_module.h. One thread at a
// time may use a tree.

#ifndef TIDEGATE_OFFLOAD_MODULE_H_
#define TIDEGATE_OFFLOAD_MODULE_H_

#include <concepts>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "tidegate/offload/parameter.h"
#include "tidegate/offload/tensor_provider.h"
#include "tidegate/offload/units.h"

namespace tidegate {

namespace internal {
class Binding;
struct ModuleAccess;
struct Captures;
}  // namespace internal

struct NamedParameter {
  std::string name;
  Parameter parameter;
};

class Module {
 public:
  // A scope guard for one call to a module. It does nothing unless the module is offloaded.
  class Call {
   private:
    friend class Module;

    // Members are destroyed in reverse order, so the lease ends before the pass.
    std::shared_ptr<void> pass_;
    std::shared_ptr<void> lease_;
  };

  explicit Module(EntryPoints entry_points = EntryPoints::kForward) : entry_points_(entry_points) {}
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  // --- Building. Two tensors with one full name are an error when the tree is loaded or saved.

  // A root has no name until it is given one.
  void SetName(std::string name) { name_ = std::move(name); }

  // Makes a child from `arguments`. This module owns it.
  template <std::derived_from<Module> Child, typename... Arguments>
  Child& AddChild(std::string name, Arguments&&... arguments) {
    auto child = std::make_unique<Child>(std::forward<Arguments>(arguments)...);
    Child& result = *child;
    Adopt(std::move(name), std::move(child));
    return result;
  }

  // Both return their argument, and do nothing with one that is unset. A buffer is state that a
  // call may change, such as a running mean.
  Parameter AddParameter(std::string name, Parameter parameter);
  Parameter AddBuffer(std::string name, Parameter buffer);

  // --- Traversal, parents first and otherwise in the order of registration

  const std::string& name() const { return name_; }
  // The non-empty names from the root down to this module, joined with dots.
  std::string FullName() const;
  // Null for a root.
  Module* parent() const { return parent_; }
  EntryPoints entry_points() const { return entry_points_; }

  // Visits this module and all of its descendants.
  void ForEach(absl::FunctionRef<void(Module&)> visit);
  void ForEach(absl::FunctionRef<void(const Module&)> visit) const;
  // The subtree's parameters or buffers, by full name. A tied one is listed once for each name.
  std::vector<NamedParameter> Parameters() const { return Collect(&Module::parameters_); }
  std::vector<NamedParameter> Buffers() const { return Collect(&Module::buffers_); }

  // --- Loading. A setting holds for the subtree, except where a lower module has its own.

  // Whether loading may cast between F16 and BF16. On by default.
  void SetCastHalves(bool on) { cast_halves_ = on; }
  // Whether Load() leaves parameters with ParameterOptions::lazy for LoadLazy(). Off by default.
  void SetLazyLoading(bool on) { lazy_loading_ = on; }

  // Where one of this module's own parameters or buffers gets its value; by default the provider's
  // tensor of `full_name`. Override it to rename, join or repack. The result is checked and cast.
  virtual absl::StatusOr<std::optional<TensorSource>> FindSource(const Parameter& parameter,
                                                                 const std::string& full_name,
                                                                 const TensorProvider& provider);

  // --- Running

  // Begins a call: keep the result until the call's work is submitted. It leases the module's unit,
  // if that is a whole subtree. The end of a call to the offloaded root is the end of a pass.
  absl::StatusOr<Call> Enter(const Stream& stream) const;

  // Starts to load the subtree's units, for an order that depends on the data.
  absl::Status Prefetch() const;

  // Copies the tensor to the host, waiting for its value, and gives it to each DebugContext on this
  // module or an ancestor. With no such context it does nothing.
  absl::Status Capture(std::string_view name, const Tensor& tensor, const Stream& stream) const;

 private:
  friend class DebugContext;
  friend struct internal::ModuleAccess;

  void Adopt(std::string name, std::unique_ptr<Module> child);
  std::vector<NamedParameter> Collect(std::vector<NamedParameter> Module::* list) const;

  const EntryPoints entry_points_;
  std::string name_;
  Module* parent_ = nullptr;
  std::vector<std::unique_ptr<Module>> children_;
  std::vector<NamedParameter> parameters_;
  std::vector<NamedParameter> buffers_;
  std::optional<bool> cast_halves_;
  std::optional<bool> lazy_loading_;
  std::vector<std::weak_ptr<internal::Captures>> captures_;

  // Set by Offload().
  std::shared_ptr<internal::Binding> binding_;
  std::optional<UnitId> unit_;
  bool in_whole_unit_ = false;
  bool ends_pass_ = false;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_MODULE_H_
