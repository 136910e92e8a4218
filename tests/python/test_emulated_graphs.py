"""CUDA graphs on the emulated GPU: a capture runs nothing, and a replay runs it all again."""

import copy

import pytest
import torch
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("gpu")]


def test_only_a_replay_computes():
    x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x.mul_(2).sum()
    assert x.tolist() == [1] * 4
    for expected in 8, 16:
        graph.replay()
        assert y.item() == expected


def test_replays_draw_what_eager_calls_would():
    def draw():
        return nn.functional.dropout(torch.rand(64, device="cuda"))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        drawn = draw()
    torch.manual_seed(1)
    replayed = [graph.replay() or drawn.tolist() for _ in range(2)]
    torch.manual_seed(1)
    assert replayed == [draw().tolist() for _ in range(2)] and replayed[0] != replayed[1]


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_edge_between_branches_is_caught_at_the_replay(gpu, waits):
    x, graph, side = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        x.add_(1)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.mul_(10)
        torch.cuda.current_stream().wait_stream(side)
    assert not gpu.take_races()
    graph.replay()
    assert x.tolist() == [20 if waits else 11] * 4
    assert ["aten::mul_" in race for race in gpu.take_races()] == ([] if waits else [True])


@pytest.mark.parametrize("at_once", [False, True])
def test_graphs_that_share_a_pool_may_not_run_at_once(gpu, at_once):
    pool, graphs = torch.cuda.graph_pool_handle(), [torch.cuda.CUDAGraph() for _ in range(2)]
    totals = [torch.zeros((), device="cuda") for _ in graphs]
    for value, (graph, total) in enumerate(zip(graphs, totals, strict=True), 1):
        with torch.cuda.graph(graph, pool):
            torch.sum(torch.full((4,), float(value), device="cuda"), 0, out=total)
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream() if at_once else None):
            graph.replay()
    torch.cuda.synchronize()
    assert bool(gpu.take_races()) == at_once
    assert at_once or [total.item() for total in totals] == [4, 8]


def test_independent_graphs_may_run_at_once():
    tensors = [torch.zeros(4, device="cuda") for _ in range(2)]
    graphs = [torch.cuda.CUDAGraph() for _ in tensors]
    for graph, tensor in zip(graphs, tensors, strict=True):
        with torch.cuda.graph(graph):
            tensor.add_(1)
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert torch.cat(tensors).tolist() == [1] * 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()


def train(model, call):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        loss = call(torch.full((3, 8), step / 4, device="cuda")).square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "graphed",
    [
        lambda model: torch.cuda.make_graphed_callables(model, (torch.ones(3, 8, device="cuda"),)),
        lambda model: torch.compile(model, backend="cudagraphs"),
    ],
    ids=["make_graphed_callables", "compile"],
)
def test_graphed_training_equals_eager_training(gpu, graphed):
    plain = network()
    model = copy.deepcopy(plain)
    before = gpu.calls()
    assert train(model, graphed(model)) == train(plain, plain)
    assert (gpu.calls() - before)["cudaGraphLaunch"] >= 4
    torch.compiler.reset()


def test_cudagraph_trees_restore_their_pool_for_a_new_branch(gpu, monkeypatch):
    restores, restore = [], torch._C._cuda_setCheckpointPoolState
    monkeypatch.setattr(
        torch._C, "_cuda_setCheckpointPoolState", lambda *a: restores.append(restore(*a))
    )
    root, *branches = (
        torch.compile(function, backend="cudagraphs")
        for function in (lambda x: x + 1, lambda x: x * 2, lambda x: x * 3)
    )
    for factor, branch in enumerate(branches, 2):
        for value in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            result = branch(root(torch.full((4,), value, device="cuda")))
            assert result.tolist() == [(value + 1) * factor] * 4
    assert restores
    del result
    torch.compiler.reset()
