#include "tidegate/offload/module_io.h"

#include <filesystem>
#include <optional>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/offload/internal/module/binding.h"
#include "tidegate/offload/internal/module/sources.h"

namespace tidegate {
namespace {

using internal::Match;
using internal::ParameterState;

absl::Status Upload(ParameterState& state, const TensorSource& source, Runtime& runtime,
                    const Stream& stream) {
  TG_ASSIGN_OR_RETURN(HostTensor value, ReadFor(state, source));
  TG_ASSIGN_OR_RETURN(Tensor tensor, runtime.Upload(std::move(value), stream, state.name));
  if (state.tensor.is_set() && state.tensor.writable()) {
    TG_RETURN_IF_ERROR(state.tensor.CopyFrom(tensor, stream));
  } else {
    state.tensor = std::move(tensor);
  }
  state.loaded = true;
  return absl::OkStatus();
}

void Release(ParameterState& state) {
  state.tensor = Tensor();
  state.loaded = false;
}

// Refuses a `path` that the parameter is still read from, since replacing that file would leave a
// running model with nothing to load. `other_files` has the files that were already checked.
absl::Status CheckNotNeeded(const std::string& path, const ParameterState& state,
                            absl::flat_hash_set<std::string>& other_files) {
  const FileRange* const range = state.source ? state.source->range() : nullptr;
  if (range == nullptr || range->file == nullptr || !other_files.insert(range->file->path).second)
    return absl::OkStatus();
  std::error_code missing;
  if (!std::filesystem::equivalent(path, range->file->path, missing)) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat(path, ": ", internal::Quote(state.name),
                   " is still read from this file. Save under another name."));
}

}  // namespace

absl::Status Load(Module& module, const TensorProvider& provider, Runtime& runtime,
                  const Stream& stream, const LoadOptions& options) {
  TG_ASSIGN_OR_RETURN(const std::vector<Match> matches,
                      internal::MatchSources(module, provider, options));
  for (const auto& [state, lazy, source] : matches) {
    if (!source) continue;
    if (state->binding != nullptr) {
      TG_RETURN_IF_ERROR(state->binding->Replace(*state, *source));
      continue;
    }
    if (lazy && !state->loaded) {
      Release(*state);
    } else {
      TG_RETURN_IF_ERROR(Upload(*state, *source, runtime, stream));
    }
    // The source is kept even if lazy loading is off, because it may be switched on later.
    if (state->options.lazy) state->source = source;
  }
  return absl::OkStatus();
}

absl::Status LoadLazy(Module& module, Runtime& runtime, const Stream& stream) {
  TG_ASSIGN_OR_RETURN(std::vector<Match> matches, internal::ListParameters(module));
  // A parameter that was released is loaded again even if lazy loading has been switched off since.
  std::erase_if(matches, [](const Match& match) {
    const ParameterState& state = *match.state;
    return state.storage || state.tensor.is_set() || !(match.lazy || state.source);
  });
  std::vector<std::string> problems;
  for (const Match& match : matches) {
    if (match.state->source || match.state->options.optional) continue;
    problems.push_back(absl::StrCat(internal::Quote(match.state->name), " has no source"));
  }
  TG_RETURN_IF_ERROR(internal::RefuseToLoad(problems));
  for (const Match& match : matches) {
    if (const std::optional<TensorSource>& source = match.state->source)
      TG_RETURN_IF_ERROR(Upload(*match.state, *source, runtime, stream));
  }
  return absl::OkStatus();
}

void ReleaseLazy(Module& module) {
  // Listing fails only for a duplicate name. Load() refuses such a tree, so there is nothing to
  // free.
  for (const Match& match : internal::ListParameters(module).value_or(std::vector<Match>())) {
    if (match.lazy && match.state->source) Release(*match.state);
  }
}

absl::Status Save(const Module& module, const std::string& path, const Stream& stream,
                  const safetensors::Metadata& metadata) {
  TG_ASSIGN_OR_RETURN(const std::vector<Match> matches, internal::ListParameters(module));
  std::vector<const ParameterState*> states;
  std::vector<safetensors::Entry> entries;
  absl::flat_hash_set<std::string> other_files;
  for (const Match& match : matches) {
    const ParameterState& state = *match.state;
    if (!state.storage && !state.tensor.is_set() && !state.source) continue;
    TG_RETURN_IF_ERROR(CheckNotNeeded(path, state, other_files));
    states.push_back(&state);
    entries.push_back({state.name, state.dtype, state.shape});
  }
  const auto produce = [&](size_t entry, safetensors::Append append) -> absl::Status {
    TG_ASSIGN_OR_RETURN(const HostTensor value, ValueOf(*states[entry], stream));
    return append(value.bytes());
  };
  return safetensors::Write(path, entries, produce, metadata);
}

}  // namespace tidegate
