// The steps that capture graphs, launch them and drop them.
//
// A launch repeats the graph's writes and reads on the captured addresses, long after its
// temporaries were freed. If the pool has given those to anyone else, one side reads a wrong byte.

#include <span>
#include <utility>

#include "tidegate/base/internal/leak.h"
#include "tidegate/base/status.h"
#include "tidegate/tests/stress/random/interpreter.h"

namespace tidegate::test {

absl::Status Interpreter::FreeInGraph(Graph& graph, const Allocation& allocation) {
  return graph.private_pool != nullptr ? graph.private_pool->Free(allocation)
                                       : graph.pool->Free(allocation);
}

// It is freed during the capture, and every launch must still find it unchanged.
absl::Status Interpreter::CaptureInput(Graph& graph, const Stream& stream, const Raw& input) {
  absl::Status status = graph.pool->Use(input.allocation, stream);
  if (status.ok()) graph.work.push_back({input.allocation.data(), input.model, false, true});
  status.Update(graph.pool->Free(input.allocation));
  return status;
}

absl::Status Interpreter::CaptureTemporaries(Graph& graph, const Stream& stream, const Step& step) {
  std::vector<Allocation>& live = graph.results;
  std::vector<Contents> models;
  for (uint32_t rounds = 2 + dice_.Below(8); rounds > 0; --rounds) {
    if (dice_.OneIn(4)) TG_RETURN_IF_ERROR(Trim(step));
    Allocation freed;
    if (!live.empty() && !dice_.OneIn(3)) {
      const size_t which = dice_.Below(live.size());
      freed = live[which];
      graph.work.push_back({freed.data(), models[which], false});
      live.erase(live.begin() + which);
      models.erase(models.begin() + which);
      TG_RETURN_IF_ERROR(FreeInGraph(graph, freed));
    }
    const Bytes size(1 + dice_.Below(1 + step.size / 2));
    PrivatePool* const apart = graph.private_pool.get();
    TG_ASSIGN_OR_RETURN(const Allocation next, apart == nullptr ? graph.pool->Allocate(size, stream)
                                               : freed.data() != nullptr && dice_.OneIn(3)
                                                   ? apart->AllocateAt(freed.data(), freed.size())
                                                   : apart->Allocate(size));
    live.push_back(next);
    graph.work.push_back({next.data(), models.emplace_back(next.size().count(), NewValue()), true});
  }
  for (size_t i = 0; i < live.size(); ++i) graph.work.push_back({live[i].data(), models[i], false});
  return absl::OkStatus();
}

absl::Status Interpreter::Capture(const Step& step) {
  TG_RETURN_IF_ERROR(DropGraph(step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  Graph& graph = graphs_[step.slot % graphs_.size()];
  const Graph& other = graphs_[(step.slot + 1) % graphs_.size()];
  TG_ASSIGN_OR_RETURN(Pool pool, PoolOf(stream));
  if (step.variant % 3 == 0) {
    graph.pool = pool;
    graph.private_pool = std::make_unique<PrivatePool>(pool, stream.handle());
    return CaptureTemporaries(graph, stream, step);
  }

  Raw input = {.model = Contents(1 + step.size / 4)};
  TG_ASSIGN_OR_RETURN(input.allocation, pool.Allocate(Bytes(input.model.size()), stream));
  const bool shares = step.variant % 3 == 1 && other.pool && other.private_pool == nullptr;
  const auto begin = [&]() -> absl::StatusOr<GraphCapture> {
    TG_RETURN_IF_ERROR(SubmitWrite(stream, input.allocation.data(), input.model));
    return shares ? other.capture.BeginSharing({&stream, 1})
                  : GraphCapture::Begin(sync_, {&stream, 1});
  };
  absl::StatusOr<GraphCapture> capture = begin();
  if (!capture.ok()) {
    TG_RETURN_IF_ERROR(pool.Free(input.allocation));
    return capture.status();
  }
  graph.pool = pool;
  graph.capture = *std::move(capture);
  if (shares) graph.last_launch = other.last_launch;
  absl::Status status = CaptureInput(graph, stream, input);
  // It is read last too, by when a temporary in its place would have spoilt it.
  if (status.ok()) status = CaptureTemporaries(graph, stream, step);
  if (status.ok()) graph.work.push_back({input.allocation.data(), input.model, false, true});
  status.Update(graph.capture.End());
  return status;
}

absl::Status Interpreter::Launch(const Step& step) {
  Graph& graph = graphs_[step.slot % graphs_.size()];
  if (!graph.pool) TG_RETURN_IF_ERROR(Capture(step));
  TG_ASSIGN_OR_RETURN(const Stream stream, StreamOf(step));
  if (stream.device() != graph.pool->device()) return absl::OkStatus();
  if (graph.private_pool == nullptr) TG_RETURN_IF_ERROR(graph.capture.Use(stream));
  TG_RETURN_IF_ERROR(sync_->Wait(stream, *graph.last_launch));
  absl::Status status;
  for (const auto& [data, model, write, is_input] : graph.work) {
    if (!status.ok()) break;
    status = write ? SubmitSet(stream, data, model.size(), model[0])
                   : SubmitCompare(stream, data, model);
  }
  *graph.last_launch = sync_->Mark(stream);
  // The graph goes on writing a result that has been freed.
  if (step.variant % 2 == 0 && !graph.results.empty()) {
    status.Update(FreeInGraph(graph, graph.results.back()));
    graph.results.pop_back();
  }
  return status;
}

absl::Status Interpreter::DropGraph(const Step& step) {
  Graph& graph = graphs_[step.slot % graphs_.size()];
  for (const Allocation& result : std::exchange(graph.results, {}))
    TG_RETURN_IF_ERROR(FreeInGraph(graph, result));
  absl::Status finished;
  if (graph.private_pool != nullptr) {
    finished = sync_->HostWait(*graph.last_launch);
    if (!finished.ok() && !absl::IsAborted(finished)) return finished;
    // After a failure nobody can say that its work is complete.
    if (!finished.ok()) internal::Leak(std::move(graph.private_pool));
  }
  graph = {};
  return finished;
}

}  // namespace tidegate::test
