// Matches a module tree's parameters and buffers with a provider's tensors, and reads their values.
// Matching itself reads no tensor's bytes.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/offload/internal/module/parameter_state.h"
#include "tidegate/offload/module_io.h"

namespace tidegate::internal {

// A parameter and its source. A tied parameter has one Match for all of its names.
struct Match {
  ParameterState* state = nullptr;
  bool lazy = false;
  // The source has the parameter's shape, and a dtype that may be cast to the parameter's.
  std::optional<TensorSource> source;
};

// Lists every parameter of the subtree once, with no sources, and sets each one's `name` to the
// first of its full names. Fails if a full name is registered twice.
absl::StatusOr<std::vector<Match>> ListParameters(const Module& root);

// Like ListParameters(), but also finds each parameter's source and checks its shape and dtype.
absl::StatusOr<std::vector<Match>> MatchSources(Module& root, const TensorProvider& provider,
                                                const LoadOptions& options);

// The source's value in the parameter's dtype.
absl::StatusOr<HostTensor> ReadFor(const ParameterState& state, const TensorSource& source);

// Returns the parameter's current value, from the offloader, the device or its source. REQUIRES:
// the parameter has a value or a source.
absl::StatusOr<HostTensor> ValueOf(const ParameterState& state, const Stream& stream);

// kInvalidArgument with a line for each problem, if there are any.
absl::Status RefuseToLoad(const std::vector<std::string>& problems);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_
