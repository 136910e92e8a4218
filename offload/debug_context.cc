#include "tidegate/offload/debug_context.h"

#include "tidegate/offload/internal/module/module_access.h"

namespace tidegate {

DebugContext::DebugContext(Module& module) : captures_(std::make_shared<internal::Captures>()) {
  std::erase_if(module.captures_, [](const auto& context) { return context.expired(); });
  module.captures_.push_back(captures_);
}

const std::map<std::string, std::vector<HostTensor>, std::less<>>& DebugContext::tensors() const {
  return captures_->by_name;
}

}  // namespace tidegate
