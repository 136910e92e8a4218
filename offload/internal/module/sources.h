// Matches a tree's parameters and buffers with a provider's tensors. It reads none of them.

#ifndef TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_
#define TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tidegate/offload/internal/module/parameter_state.h"
#include "tidegate/offload/module_io.h"

namespace tidegate::internal {

// One for all the names of a tied parameter.
struct Match {
  ParameterState* state = nullptr;
  bool lazy = false;
  // Its shape is the parameter's, and its dtype may be cast to the parameter's.
  std::optional<TensorSource> source;
};

// Every parameter of the subtree once, with no sources. It sets each one's `name` to the first of
// its full names, and refuses a full name that two have.
absl::StatusOr<std::vector<Match>> ListParameters(const Module& root);

// The same with their sources.
absl::StatusOr<std::vector<Match>> MatchSources(Module& root, const TensorProvider& provider,
                                                const LoadOptions& options);

// The source's value in the parameter's dtype.
absl::StatusOr<HostTensor> ReadFor(const ParameterState& state, const TensorSource& source);

// The parameter's present value, from wherever it is. REQUIRES: it has one, or a source.
absl::StatusOr<HostTensor> ValueOf(const ParameterState& state, const Stream& stream);

// kInvalidArgument with a line for each problem, if there are any.
absl::Status RefuseToLoad(const std::vector<std::string>& problems);

}  // namespace tidegate::internal

#endif  // TIDEGATE_OFFLOAD_INTERNAL_MODULE_SOURCES_H_
