// Captured graphs and their launches.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

using Steps = std::vector<std::function<void()>>;

struct Executable {
  // In the order of their capture.
  std::vector<Node> nodes;
  // Their work, in the order in which it runs.
  std::shared_ptr<const Steps> steps;
  // For each captured lane but the origin, the lane that the observer knows it by.
  std::map<Lane, Lane> branches;
  Position last_launch;
};

struct Graphs {
  std::map<CUgraph, std::vector<Node>> graphs;
  std::map<CUgraphExec, Executable> executables;
  uintptr_t next_handle = 1;
};

Graphs& graphs() { return Shared<Graphs>(); }

template <typename Map>
auto& Find(Map& map, typename Map::key_type handle) {
  const auto found = map.find(handle);
  Require(found != map.end(), "the graph was destroyed or never created");
  return found->second;
}

// Later nodes go as early as their edges allow, so that a missing edge changes the result.
Steps WorstOrder(const std::vector<Node>& nodes) {
  Steps steps;
  std::vector<bool> placed(nodes.size());
  // A depth-first search, with a stack of its own because a model's graph is deep.
  std::vector<size_t> stack(nodes.size());
  std::iota(stack.begin(), stack.end(), 0);
  while (!stack.empty()) {
    const size_t node = stack.back();
    std::optional<size_t> latest;
    for (const auto& [lane, before] : nodes[node].after) {
      if (!placed[before]) latest = std::max(before, latest.value_or(0));
    }
    if (latest) {
      stack.push_back(*latest);
      continue;
    }
    stack.pop_back();
    if (!placed[node] && nodes[node].work) steps.push_back(nodes[node].work);
    placed[node] = true;
  }
  return steps;
}

// Reports each node as work on its own lane, so that unordered branches show as such.
void ReportLaunch(const Executable& executable, Lane stream) {
  const Mark start = observer().MarkEnd(stream);
  for (const auto& [captured, branch] : executable.branches) observer().Follow(branch, start);
  std::vector<Mark> marks;
  for (const Node& node : executable.nodes) {
    const Lane lane = node.lane == kOriginLane ? stream : executable.branches.at(node.lane);
    for (const auto& [captured, before] : node.after) observer().Follow(lane, marks[before]);
    observer().Submit(lane, node.footprint);
    marks.push_back(observer().MarkEnd(lane));
  }
  for (const auto& [captured, branch] : executable.branches) {
    observer().Follow(stream, observer().MarkEnd(branch));
  }
}

// NOLINTNEXTLINE(google-runtime-int): the driver's type.
CUresult GraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  Require(flags == 0, "the flags are not in the stand-in");
  *handle = ToHandle<CUgraphExec>(graphs().next_handle++);
  Executable& executable = graphs().executables[*handle];
  executable.nodes = Find(graphs().graphs, graph);
  executable.steps = std::make_shared<const Steps>(WorstOrder(executable.nodes));
  for (const Node& node : executable.nodes) {
    if (node.lane == kOriginLane || executable.branches.contains(node.lane)) continue;
    const Lane branch = executable.branches[node.lane] = NewLane();
    observer().Begin(branch,
                     "branch " + std::to_string(executable.branches.size()) + " of a graph");
  }
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GraphInstantiateWithFlags, 11040, kRelaxed);

CUresult GraphLaunch(CUgraphExec handle, CUstream stream) {
  Executable& executable = Find(graphs().executables, handle);
  Operation launch{.after = {executable.last_launch}};
  for (const Node& node : executable.nodes) {
    for (const std::weak_ptr<Block>& block : node.memory) {
      Require(!block.expired(), "the graph uses memory that was given back since its capture");
      launch.memory.push_back(block.lock());
    }
    for (const Access& access : node.mapped) {
      const Place place = Locate(access.address, access.size);
      Require(place.kind == Place::Kind::kMapped, "the graph uses addresses that are not reserved");
      launch.memory.insert(launch.memory.end(), place.blocks.begin(), place.blocks.end());
    }
  }
  launch.work = [steps = executable.steps] {
    for (const auto& step : *steps) step();
  };
  Enqueue(stream, std::move(launch));
  ReportLaunch(executable, UseStream(stream)->id);
  executable.last_launch = End(stream);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GraphLaunch, 10000, kContext);

CUresult GraphDestroy(CUgraph handle) {
  Find(graphs().graphs, handle);
  graphs().graphs.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GraphDestroy, 10000, kRelaxed);

// Launches that are queued still run.
CUresult GraphExecDestroy(CUgraphExec handle) {
  for (const auto& [captured, branch] : Find(graphs().executables, handle).branches)
    observer().End(branch);
  graphs().executables.erase(handle);
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GraphExecDestroy, 10000, kRelaxed);

}  // namespace

CUgraph AddGraph(std::vector<Node> nodes) {
  auto* handle = ToHandle<CUgraph>(graphs().next_handle++);
  graphs().graphs[handle] = std::move(nodes);
  return handle;
}

size_t CountNodes(CUgraph graph) { return Find(graphs().graphs, graph).size(); }

void CountGraphs(Usage& usage) {
  usage.graphs = static_cast<int>(graphs().graphs.size() + graphs().executables.size());
}

}  // namespace tidegate::fake_cuda
