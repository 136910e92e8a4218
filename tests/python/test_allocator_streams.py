"""The pool with several streams, devices and processes."""

import ctypes
import threading
import time

import pytest
import tidegate.torch
import torch
from allocators import MIB, limit_to, new, on_both, use
from isolation import isolated

pytestmark = pytest.mark.gpu


def calls_of(action):
    import emulated_gpu

    before = emulated_gpu.calls()
    action()
    return emulated_gpu.calls() - before


@isolated
def test_a_block_takes_no_call_of_the_driver():
    use("tidegate")
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            new(MIB)
            # What remains is PyTorch asking which device is current.
            assert set(calls_of(lambda: new(MIB))) <= {"cudaGetDevice"}


@pytest.mark.parametrize("reader_device", [0, 1])
@pytest.mark.parametrize("default_reads", [False, True])
@on_both
@isolated
def test_record_stream_holds_the_block_and_adds_no_wait(allocator, default_reads, reader_device):
    from emulated_gpu import Gate

    use(allocator)
    owner, reader = torch.cuda.default_stream(0), torch.cuda.Stream(reader_device)
    if default_reads:
        owner, reader = torch.cuda.Stream(0), torch.cuda.default_stream(reader_device)
    with torch.cuda.stream(owner):
        new(20 * MIB).fill_(0)
        source = new(20 * MIB).fill_(1)
        address = source.data_ptr()
        with Gate(owner):
            assert "cuStreamWaitEvent" not in calls_of(lambda: source.record_stream(reader))
            assert reader.query()
        reader.wait_stream(owner)
        with Gate(reader):
            if reader_device == 0:
                with torch.cuda.stream(reader):
                    total = source.sum()
            source = None
            assert new(20 * MIB).fill_(2).data_ptr() != address
            assert torch.cuda.memory_stats(0)["active_bytes.all.current"] >= 20 * MIB
        reader.synchronize()
        assert reader_device != 0 or total.item() == 20 * MIB


@on_both
@isolated
def test_the_checker_finds_a_missing_record_stream(allocator):
    import emulated_gpu

    use(allocator)
    # A larger block would be unmapped before its reuse, and that race ends the process.
    side, source, copy = torch.cuda.Stream(), new(8 * MIB).fill_(1), new(8 * MIB)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy.copy_(source)
    del source
    new(8 * MIB).fill_(2)
    assert emulated_gpu.take_races()


@on_both
@isolated
def test_a_side_stream_needs_no_record_stream_if_the_owner_waits_for_it(allocator):
    use(allocator)
    side, x = torch.cuda.Stream(), new(64 * MIB).fill_(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        for _ in range(3):
            x = x.clone()
    torch.cuda.current_stream().wait_stream(side)
    assert x.min().item() == x.max().item() == 1


@pytest.mark.parametrize("size", [4 * MIB, 64 * MIB])
@pytest.mark.parametrize("short_of_memory", [False, True])
@isolated
def test_a_third_stream_does_not_overwrite_what_was_never_recorded(size, short_of_memory):
    tidegate.torch.install_allocator(size + 6 * MIB if short_of_memory else None)
    main, producer, third = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    results = []
    for _ in range(3):
        producer.wait_stream(main)
        with torch.cuda.stream(producer):
            batch = new(size).fill_(1)
        main.wait_stream(producer)
        torch.cuda._sleep(200_000_000)
        results.append(batch.max())
        del batch
        producer.synchronize()
        with torch.cuda.stream(third):
            new(size).fill_(99)
    assert [result.item() for result in results] == [1, 1, 1]


@on_both
@isolated
def test_empty_cache_waits_for_work_that_was_never_recorded(allocator):
    use(allocator)
    side, source, copy = torch.cuda.Stream(), new(8 * MIB).fill_(1), new(8 * MIB)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        copy.copy_(source)
    del source
    torch.cuda.empty_cache()
    side.synchronize()
    assert copy.min().item() == copy.max().item() == 1


@isolated
def test_streams_take_turns_in_a_budget_that_holds_one_block():
    tidegate.torch.install_allocator("34MiB")
    totals = []
    for value, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            totals.append(new(30 * MIB).fill_(value).max())
    torch.cuda.synchronize()
    assert [total.item() for total in totals] == list(range(6))


@on_both
@isolated
def test_an_external_stream_may_be_destroyed_before_its_tensors(allocator):
    use(allocator)
    limit_to(64 * MIB)
    runtime, handle = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), 1, 0) == 0
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        first = new(20 * MIB).fill_(1).data_ptr()
        survivor = new(20 * MIB).fill_(2)
        assert survivor.data_ptr() == first
        new(20 * MIB).fill_(3)
    assert runtime.cudaStreamDestroy(handle) == 0
    new(40 * MIB).fill_(4)
    assert survivor.max().item() == 2
    del survivor
    new(60 * MIB).fill_(5)


@pytest.mark.parametrize("late", [False, True])
@isolated
def test_peers_reach_the_pool(late):
    if late:
        torch.ones(1, device="cuda:0").to("cuda:1").to("cuda:0")
    use("tidegate")
    values = torch.arange(12.0, device="cuda:0").view(3, 4)
    for _ in range(2):
        # The first is a plain copy, and the second a kernel that writes the other device's memory.
        there = values.to("cuda:1").t().to("cuda:0", torch.float64).to("cuda:1", torch.int64)
        assert there.tolist() == values.t().tolist()
        torch.cuda.empty_cache()


def _double(allocator, inbox, outbox):
    use(allocator)
    tensor = inbox.get()
    tensor.mul_(2)
    torch.cuda.synchronize()
    del tensor
    outbox.put("done")


@pytest.mark.parametrize("consumer", ["native", "tidegate"])
@isolated
def test_another_process_writes_a_shared_tensor(consumer):
    use("tidegate")
    context = torch.multiprocessing.get_context("spawn")
    inbox, outbox = context.Queue(), context.Queue()
    child = context.Process(target=_double, args=(consumer, inbox, outbox))
    child.start()
    whole = torch.arange(1000.0, device="cuda")
    view = whole[10:]
    inbox.put(view[:5])
    assert outbox.get(timeout=300) == "done"
    child.join()
    assert child.exitcode == 0 and whole[9:16].tolist() == [9, 20, 22, 24, 26, 28, 15]
    assert torch.cuda.memory_allocated() == 4096
    del whole, view
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == 0


@isolated
def test_a_queue_moves_a_tensor_before_its_thread_gets_to_it():
    use("tidegate")
    queue, layer = torch.multiprocessing.get_context("spawn").Queue(), torch.nn.Linear(4, 4).cuda()
    queue._start_thread = lambda: None
    before = layer.weight.data_ptr()
    queue.put({"model": layer})
    assert layer.weight.data_ptr() != before


@isolated
def test_pytorchs_allocator_gets_what_the_pool_has_cached():
    use("tidegate")
    new(torch.cuda.mem_get_info()[0] - 8 * MIB)
    torch.cuda.memory.caching_allocator_enable(False)
    assert new(64 * MIB).fill_(1).sum() == 64 * MIB


@isolated
def test_a_free_during_empty_cache_is_not_covered_by_its_wait():
    import emulated_gpu

    use("tidegate")
    runtime, handle = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    assert runtime.cudaStreamCreateWithPriority(ctypes.byref(handle), 1, 0) == 0
    external = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(external):
        tensors = [new(20 * MIB), new(20 * MIB)]
    tensors.pop()
    waits = emulated_gpu.calls()["cudaDeviceSynchronize"]
    first = emulated_gpu.Gate()
    emptying = threading.Thread(target=torch.cuda.empty_cache)
    emptying.start()
    while emulated_gpu.calls()["cudaDeviceSynchronize"] == waits:
        time.sleep(0.001)
    with torch.cuda.stream(external):
        tensors[0].fill_(1)
    threading.Timer(0.2, first.open).start()
    tensors.clear()
    emptying.join()
    assert torch.cuda.memory_reserved() >= 20 * MIB


@isolated
def test_a_tensor_that_a_graph_may_use_is_not_moved_for_sharing():
    from torch.multiprocessing.reductions import reduce_tensor

    use("tidegate")
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        counter += 1
    with pytest.raises(tidegate.Error, match="share a clone"):
        reduce_tensor(counter)
    reduce_tensor(counter.clone())
    graph.replay()
    del graph
    reduce_tensor(counter)
    assert counter.item() == 1
