// Captured graphs and their launches.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "tidegate/tests/fake_cuda/capture.h"
#include "tidegate/tests/fake_cuda/driver.h"
#include "tidegate/tests/fake_cuda/streams.h"

namespace tidegate::fake_cuda {
namespace {

struct Executable {
  // In the order in which they run.
  std::vector<Node> nodes;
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
std::vector<Node> WorstOrder(const std::vector<Node>& nodes) {
  std::vector<Node> order;
  std::set<size_t> done;
  const std::function<void(size_t)> place = [&](size_t node) {
    if (!done.insert(node).second) return;
    std::for_each(nodes[node].after.rbegin(), nodes[node].after.rend(), place);
    order.push_back(nodes[node]);
  };
  for (size_t node = nodes.size(); node-- > 0;) place(node);
  return order;
}

// NOLINTNEXTLINE(google-runtime-int): the driver's type.
CUresult GraphInstantiateWithFlags(CUgraphExec* handle, CUgraph graph, unsigned long long flags) {
  Require(flags == 0, "the flags are not in the stand-in");
  *handle = ToHandle<CUgraphExec>(graphs().next_handle++);
  graphs().executables[*handle].nodes = WorstOrder(Find(graphs().graphs, graph));
  return CUDA_SUCCESS;
}
FAKE_CUDA_EXPORT(GraphInstantiateWithFlags, 11040, kRelaxed);

CUresult GraphLaunch(CUgraphExec handle, CUstream stream) {
  Executable& executable = Find(graphs().executables, handle);
  Operation launch{.after = {executable.last_launch}};
  std::vector<std::function<void()>> steps;
  for (const Node& node : executable.nodes) {
    if (node.work) steps.push_back(node.work);
    for (const std::weak_ptr<Block>& block : node.memory) {
      Require(!block.expired(), "the graph uses memory that was given back since its capture");
      launch.memory.push_back(block.lock());
    }
  }
  launch.work = [steps = std::move(steps)] {
    for (const auto& step : steps) step();
  };
  Enqueue(stream, std::move(launch));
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
  Find(graphs().executables, handle);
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

void CountGraphs(Usage& usage) {
  usage.graphs = static_cast<int>(graphs().graphs.size() + graphs().executables.size());
}

}  // namespace tidegate::fake_cuda
