"""The pool under CUDA graphs, MemPools and graph trees."""

import ctypes
import gc
import threading

import pytest
import torch
from allocators import MIB, limit_to, new, on_both, use
from isolation import isolated

pytestmark = pytest.mark.gpu

#: The elements of a float32 tensor of 12 MiB.
COUNT = 3 * MIB


def chain(x, length):
    for _ in range(length):
        x = x + 1
    return x


def capture(function, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        return graph, function()


def churn():
    """Overwrites all that the allocator takes to be free."""
    return [new(size).fill_(0x7F) for size in [12 * MIB] * 4 + [512] * 8]


def reserved_by(pool):
    segments = torch.cuda.memory_snapshot()
    return sum(s["total_size"] for s in segments if s["segment_pool_id"] == pool)


@on_both
@isolated
def test_a_graph_holds_its_peak_until_it_is_gone(allocator):
    use(allocator)
    x = torch.zeros(COUNT, device="cuda")
    graph, y = capture(lambda x=x: chain(x, 20))
    assert 24 * MIB <= reserved_by(graph.pool()) <= 26 * MIB
    for start in range(3):
        torch.cuda.empty_cache()
        others = churn()
        x.fill_(start)
        graph.replay()
        assert y.eq(start + 20).all() and all(other.eq(0x7F).all() for other in others)
    graph.replay()
    del graph, others
    torch.cuda.empty_cache()
    churn()
    assert y.eq(22).all()
    del x, y
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@on_both
@isolated
def test_graphs_that_share_a_pool_share_their_temporaries(allocator):
    use(allocator)
    x, pool = torch.zeros(COUNT, device="cuda"), torch.cuda.graph_pool_handle()
    graphs = [capture(lambda n=n: chain(x, n)[:1].clone(), pool) for n in (4, 5, 6, 7)]
    assert reserved_by(pool) <= 28 * MIB
    del graphs[0]
    torch.cuda.empty_cache()
    churn()
    for graph, _ in graphs:
        graph.replay()
    assert [result.item() for _, result in graphs] == [5, 6, 7]


@on_both
@isolated
def test_memory_is_freed_again_after_a_capture_has_failed(allocator):
    use(allocator)
    x, stream = torch.zeros(1, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        capture(x.item)
    torch.cuda.set_stream(stream)
    before = torch.cuda.memory_allocated()
    limit_to(64 * MIB)
    for _ in range(10):
        new(20 * MIB)
    assert torch.cuda.memory_allocated() == before


@on_both
@isolated
def test_a_use_on_a_branch_is_remembered_when_a_mempool_is_entered_again(allocator):
    use(allocator)
    pool, side = torch.cuda.MemPool(), torch.cuda.Stream()

    def enter_twice():
        main = torch.cuda.current_stream()
        with torch.cuda.use_mem_pool(pool):
            crossing = torch.ones(COUNT, device="cuda")
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = crossing + 1
        crossing.record_stream(side)
        with torch.cuda.use_mem_pool(pool):
            del crossing
            torch.zeros(COUNT, device="cuda")
        main.wait_stream(side)
        return result

    graph, result = capture(enter_twice)
    graph.replay()
    assert result.eq(2).all()


@on_both
@isolated
def test_branches_of_a_graph_never_get_each_others_memory(allocator):
    use(allocator)
    inputs, side = [torch.ones(COUNT, device="cuda")], torch.cuda.Stream()

    def fork_and_join():
        main = torch.cuda.current_stream()
        crossing = inputs[0] + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            left = chain(crossing, 3) + inputs[0]
        crossing.record_stream(side)
        del crossing
        inputs.clear()
        right = chain(torch.zeros(COUNT, device="cuda"), 5)
        main.wait_stream(side)
        return left + right

    graph, result = capture(fork_and_join)
    graph.replay()
    assert result.eq(11).all() and torch.cuda.memory_allocated() < result.nbytes + MIB


@on_both
@isolated
def test_running_out_in_a_capture_raises_and_the_memory_comes_back(allocator):
    use(allocator)
    limit_to(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        capture(lambda: [new(20 * MIB).fill_(1) for _ in range(4)])
    gc.collect()
    assert new(56 * MIB).fill_(1).max().item() == 1


@isolated
def test_other_threads_allocate_during_a_capture():
    use("tidegate")
    x, graph, stream = (
        torch.zeros(COUNT, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    with torch.cuda.stream(stream):
        new(4 * MIB)
    kept = []
    with torch.cuda.stream(stream):
        graph.capture_begin()
        y = chain(x, 2)
        thread = threading.Thread(target=lambda: kept.extend([new(4 * MIB), new(40 * MIB)]))
        thread.start()
        thread.join()
        y = chain(y, 2)
        graph.capture_end()
    graph.replay()
    assert len(kept) == 2 and y.eq(4).all() and reserved_by(graph.pool()) < 40 * MIB


@on_both
@isolated
def test_graphed_callables_train_as_eager_ones(allocator):
    use(allocator)

    def train(graphed):
        torch.manual_seed(0)
        layers = torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32)
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if graphed:
            model = torch.cuda.make_graphed_callables(model, (torch.ones(8, 32, device="cuda"),))
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(8, 32).cuda()).square().mean().backward()
            optimizer.step()
            churn()
        return [parameter.cpu() for parameter in model.parameters()]

    assert all(map(torch.equal, train(graphed=True), train(graphed=False)))


@on_both
@isolated
def test_graph_trees_go_back_to_a_checkpoint_for_another_branch(allocator):
    from torch._inductor import config, cudagraph_trees

    use(allocator)
    config.triton.slow_path_cudagraph_asserts = True

    def graphed(function):
        return torch.compile(function, backend="cudagraphs", fullgraph=True)

    def stem(x):
        return (x + 1) * 2, x - 1

    first, left, right = graphed(stem), graphed(lambda y: y.sin() + 1), graphed(lambda y: y * y - 3)
    for step in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full((1000,), float(step), device="cuda")
        doubled, less = first(x)
        if step % 3 == 2:
            assert right(doubled).eq((2 * step + 2) ** 2 - 3).all()
        else:
            assert torch.equal(left(doubled), ((x + 1) * 2).sin() + 1)
        assert less.eq(step - 1).all()
        churn()
    assert cudagraph_trees.get_container(0).tree_manager.debug_checkpointing_counter > 0


@on_both
@isolated
def test_a_mempool_keeps_its_memory_apart_until_it_is_gone(allocator):
    use(allocator)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        address = new(20 * MIB).fill_(1).data_ptr()
        assert pool.use_count() == 2
    torch.cuda.empty_cache()
    assert new(20 * MIB).data_ptr() != address and pool.use_count() == 1
    assert sum(segment["total_size"] for segment in pool.snapshot()) == 20 * MIB
    with torch.cuda.use_mem_pool(pool):
        assert new(20 * MIB).fill_(2).data_ptr() == address
    del pool
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.parametrize("lends", [False, True])
@on_both
@isolated
def test_a_mempool_lends_its_memory_only_if_it_says_so(allocator, lends):
    use(allocator)
    limit_to(60 * MIB)
    pool = torch.cuda.MemPool(use_on_oom=lends)
    with torch.cuda.use_mem_pool(pool):
        address = new(40 * MIB).data_ptr()
    if lends:
        assert new(40 * MIB).data_ptr() == address
    else:
        with pytest.raises(torch.OutOfMemoryError):
            new(40 * MIB)


@on_both
@isolated
def test_a_mempool_with_an_allocator_of_its_own_uses_that(allocator):
    use(allocator)
    runtime, given = ctypes.CDLL("libcudart.so.13"), {}

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def allocate(size, _device, _stream):
        address = ctypes.c_void_p()
        runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size))
        given[address.value] = size
        return address.value

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    def free(address, _size, _device, _stream):
        del given[address]
        runtime.cudaFree(ctypes.c_void_p(address))

    addresses = (ctypes.cast(function, ctypes.c_void_p).value for function in (allocate, free))
    custom = torch._C._cuda_customAllocator(*addresses)
    pool = torch.cuda.MemPool(custom)
    with torch.cuda.use_mem_pool(pool):
        tensor = new(20 * MIB)
    assert given == {tensor.data_ptr(): 20 * MIB} and new(MIB).data_ptr() not in given
    del tensor, pool
    assert not given


@isolated
def test_a_graph_from_before_the_installation_goes_on_and_shares_its_pool():
    x = torch.zeros(COUNT, device="cuda")
    older, first = capture(lambda: chain(x, 3))
    use("tidegate")
    newer, second = capture(lambda: chain(first, 2), older.pool())
    churn()
    older.replay()
    del older
    torch.cuda.empty_cache()
    newer.replay()
    assert second.eq(5).all()
