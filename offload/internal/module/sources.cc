#include "tidegate/offload/internal/module/sources.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tidegate/base/internal/quote.h"
#include "tidegate/memory/cast.h"
#include "tidegate/offload/internal/module/binding.h"
#include "tidegate/offload/internal/module/module_access.h"

namespace tidegate::internal {
namespace {

bool IsHalf(Dtype dtype) { return dtype == Dtype::kF16 || dtype == Dtype::kBf16; }

// Why the source does not fit the parameter; empty if it does.
std::string Misfit(const ParameterState& state, const TensorSource& source, const Module& owner,
                   bool convert) {
  if (!source.block_type().empty()) {
    return absl::StrCat("is quantised as ", source.block_type(),
                        "; override FindSource() to decode it, or to give its AsBytes()");
  }
  if (source.shape() != state.shape) {
    return absl::StrCat("has shape [", absl::StrJoin(source.shape(), ", "), "], not [",
                        absl::StrJoin(state.shape, ", "), "]");
  }
  const absl::StatusOr<Bytes> size = ContiguousSize(source.dtype(), source.shape());
  if (!size.ok()) return absl::StrCat("is invalid: ", size.status().message());
  if (source.range() != nullptr && source.range()->length != *size) {
    return absl::StrCat("has ", source.range()->length.count(), " bytes, not ", size->count());
  }
  if (source.dtype() == state.dtype) return "";
  const bool possible = CanCast(state.dtype, source.dtype());
  const bool halves = IsHalf(state.dtype) && IsHalf(source.dtype());
  if (possible && (convert || (halves && ModuleAccess::CastsHalves(owner)))) return "";
  return absl::StrCat(
      "is ", DtypeName(source.dtype()), ", not ", DtypeName(state.dtype),
      possible ? "; set LoadOptions::convert to cast it" : "; override FindSource() to convert it");
}

}  // namespace

absl::Status RefuseToLoad(const std::vector<std::string>& problems) {
  if (problems.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("cannot load the module:\n  ", absl::StrJoin(problems, "\n  ")));
}

absl::StatusOr<std::vector<Match>> ListParameters(const Module& root) {
  std::vector<Match> matches;
  absl::flat_hash_map<const ParameterState*, size_t> places;
  absl::flat_hash_set<std::string> names;
  absl::Status status;
  root.ForEach([&](const Module& module) {
    for (const auto& [short_name, parameter] : ModuleAccess::Own(module)) {
      const std::string name = JoinNames(module.FullName(), short_name);
      if (!names.insert(name).second)
        status.Update(
            absl::InvalidArgumentError(absl::StrCat(Quote(name), " is registered twice")));
      ParameterState& state = ParameterState::Of(parameter);
      const auto [place, first] = places.emplace(&state, matches.size());
      if (first) {
        state.name = name;
        matches.push_back({.state = &state, .lazy = state.options.lazy});
      }
      // A tied parameter is lazy only if all of its modules load lazily, since any other module
      // expects the value to be on the device.
      if (!ModuleAccess::LoadsLazily(module)) matches[place->second].lazy = false;
    }
  });
  TG_RETURN_IF_ERROR(status);
  return matches;
}

absl::StatusOr<std::vector<Match>> MatchSources(Module& root, const TensorProvider& provider,
                                                const LoadOptions& options) {
  TG_ASSIGN_OR_RETURN(std::vector<Match> matches, ListParameters(root));
  absl::flat_hash_map<const ParameterState*, Match*> match_of;
  for (Match& match : matches) match_of[match.state] = &match;

  std::vector<std::string> problems;
  absl::Status status;
  root.ForEach([&](Module& module) {
    for (const auto& [short_name, parameter] : ModuleAccess::Own(module)) {
      Match& match = *match_of.at(&ParameterState::Of(parameter));
      if (match.source || !status.ok()) continue;
      const std::string name = JoinNames(module.FullName(), short_name);
      absl::StatusOr<std::optional<TensorSource>> found =
          module.FindSource(parameter, name, provider);
      status = WithContext(found.status(), absl::StrCat("cannot load ", Quote(name)));
      if (!found.ok() || !*found) continue;
      match.source = *std::move(found);
      const std::string misfit = Misfit(*match.state, *match.source, module, options.convert);
      if (!misfit.empty()) problems.push_back(absl::StrCat(Quote(name), " ", misfit));
    }
  });
  TG_RETURN_IF_ERROR(status);
  for (const Match& match : matches) {
    if (match.source || match.state->options.optional || options.partial) continue;
    problems.push_back(absl::StrCat(Quote(match.state->name), " is missing"));
  }
  TG_RETURN_IF_ERROR(RefuseToLoad(problems));
  return matches;
}

absl::StatusOr<HostTensor> ReadFor(const ParameterState& state, const TensorSource& source) {
  const absl::StatusOr<HostTensor> value = source.Read();
  TG_RETURN_IF_ERROR(WithContext(value.status(), absl::StrCat("cannot load ", Quote(state.name))));
  return value->Cast(state.dtype);
}

absl::StatusOr<HostTensor> ValueOf(const ParameterState& state, const Stream& stream) {
  if (state.storage) return state.binding->Read(state);
  if (state.tensor.is_set()) return state.tensor.Value(stream);
  return ReadFor(state, *state.source);
}

}  // namespace tidegate::internal
