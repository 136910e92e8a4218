// Collects, on the host, the tensors that a subtree gives to Module::Capture() while this exists.
//
// Each capture waits for its stream, so a context is for debugging, not for timing. Contexts may
// overlap, and may outlive their module. Use a context only on the thread that uses the tree.

#ifndef TIDEGATE_OFFLOAD_DEBUG_CONTEXT_H_
#define TIDEGATE_OFFLOAD_DEBUG_CONTEXT_H_

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tidegate/memory/host_tensor.h"
#include "tidegate/offload/module.h"

namespace tidegate {

class DebugContext {
 public:
  explicit DebugContext(Module& module);

  // The captured tensors by full name, with one value for each call to Capture().
  const std::map<std::string, std::vector<HostTensor>, std::less<>>& tensors() const;

 private:
  const std::shared_ptr<internal::Captures> captures_;
};

}  // namespace tidegate

#endif  // TIDEGATE_OFFLOAD_DEBUG_CONTEXT_H_
