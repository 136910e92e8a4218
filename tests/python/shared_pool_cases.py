"""PyTorch, CuPy, Numba and RMM in one pool. test_shared_pool.py runs these in their own process.

The emulated GPU runs no kernel of CuPy's or Numba's, so their work is fills and copies. Its race
checker fails a test in which memory is reused before its work.
"""

import concurrent.futures
import ctypes
import gc
import os
import types

import cupy
import emulated_gpu
import numpy
import pytest
import rmm
import tidegate.cupy
import tidegate.numba
import tidegate.rmm
import tidegate.torch
import torch
from cupy.cuda import runtime
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError
from rmm.pylibrmm.stream import Stream as RmmStream
from tidegate import _driver, _pool

MIB = 1 << 20
BUDGET = 8 * MIB
#: Two blocks of this size do not fit, so the second must reuse the first.
MOST = 6 * MIB

older = {"cupy": cupy.asarray(numpy.arange(9)), "numba": cuda.to_device(numpy.arange(9))}
tidegate.numba.install_allocator("1GiB")
pools = tidegate.cupy.install_allocator(BUDGET)
tidegate.torch.install_allocator()
tidegate.rmm.install_allocator()
pool = pools[0]


def live(device=0):
    return pools[device].stats()["live_bytes"]


@pytest.fixture(autouse=True)
def nothing_is_left(gpu):
    yield
    if live(0) or live(1):
        gc.collect()
    for device in pools:
        torch.cuda.synchronize(device)
        pools[device].trim()
        assert live(device) == 0


def gate(stream):
    """Holds the stream with this handle."""
    return emulated_gpu.Gate(
        types.SimpleNamespace(cuda_stream=stream, device=torch.device("cuda:0"))
    )


def fill(address, stream, size=MOST):
    runtime.memsetAsync(address, 1, size, stream)


def reuse_in_pytorch(held=None):
    """Takes the freed block on a stream that is ordered with no other, and writes all of it."""
    with torch.cuda.stream(torch.cuda.Stream()):
        assert pool.stats()["live_bytes"] == 0
        if held is not None:
            held.open()
        torch.zeros(MOST, dtype=torch.uint8, device="cuda")


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        return threads.submit(function).result()


class RmmBlock:
    """RMM's DeviceBuffer calls a static CUDA runtime, which cannot start here."""

    def __init__(self, size):
        self.resource, self.size = rmm.mr.get_current_device_resource(), size
        self.address = 0
        self.address = self.resource.allocate(size)

    def __del__(self):
        self.resource.deallocate(self.address, self.size)


MAKERS = {
    "torch": lambda size: torch.empty(size, dtype=torch.uint8, device="cuda"),
    "cupy": lambda size: cupy.empty(size, "uint8"),
    "numba": lambda size: cuda.device_array(size, "uint8"),
    "rmm": RmmBlock,
}
OUT_OF_MEMORY = {
    "torch": (torch.OutOfMemoryError, "CUDA out of memory"),
    "cupy": (cupy.cuda.memory.OutOfMemoryError, "limit set to: 8,388,608 bytes"),
    "numba": (CudaAPIError, "CUDA_ERROR_OUT_OF_MEMORY.*budget"),
    "rmm": (MemoryError, "budget"),
}


# --- One pool


@pytest.mark.parametrize("second", MAKERS)
@pytest.mark.parametrize("first", MAKERS)
def test_a_library_runs_out_until_another_has_freed(first, second):
    held = MAKERS[first](MOST)
    assert live() == MOST
    kind, message = OUT_OF_MEMORY[second]
    with pytest.raises(kind, match=message):
        MAKERS[second](MOST)
    del held
    held = MAKERS[second](MOST)
    assert (
        held is not None
        and live() == MOST
        and pool.stats()["peak_reserved_bytes"] <= BUDGET == pool.budget()
    )


@pytest.mark.parametrize("library", ["cupy", "numba", "rmm"])
def test_garbage_is_collected_before_running_out(library):
    cycle = [MAKERS[library](MOST)]
    cycle.append(cycle)
    del cycle
    assert MAKERS[library](MOST) is not None


@pytest.mark.parametrize("library", ["cupy", "numba", "rmm"])
def test_what_pytorch_freed_on_an_external_stream_is_shared(library):
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        MAKERS["torch"](MOST)
    assert MAKERS[library](MOST) is not None


@pytest.mark.parametrize("library", MAKERS)
def test_an_empty_array_takes_nothing(library):
    empty = MAKERS[library](0)
    assert empty is not None and live() == 0


def test_older_arrays_stay_with_their_allocators():
    assert older["cupy"].get().tolist() == older["numba"].copy_to_host().tolist() == [*range(9)]
    before = emulated_gpu.calls()
    older.clear()
    cuda.current_context().memory_manager.deallocations.clear()
    cupy.get_default_memory_pool().free_all_blocks()
    assert (emulated_gpu.calls() - before)["cudaFree"] == 2


@pytest.mark.parametrize("library", ["cupy", "numba", "rmm"])
def test_each_gpu_has_its_own_pool_which_its_peers_can_use(library):
    with torch.cuda.device(1):
        made = MAKERS[library](MOST)
        assert (live(0), live(1)) == (0, MOST)
    address = made.address if library == "rmm" else made.__cuda_array_interface__["data"][0]
    fill(address, 0)  # From the first GPU.
    torch.cuda.synchronize(0)
    del made
    assert live(1) == 0


def test_an_exchanged_array_lives_as_long_as_its_borrower():
    values = numpy.arange(1000)
    from_cupy = torch.from_dlpack(cupy.asarray(values))
    from_numba = cupy.asarray(cuda.to_device(values))
    from_torch = cuda.as_cuda_array(torch.from_numpy(values).cuda())
    assert live() == 3 * values.nbytes
    overwritten = [cupy.zeros_like(from_numba) for _ in range(3)]
    assert from_cupy.tolist() == from_numba.get().tolist() == values.tolist()
    assert from_torch.copy_to_host().tolist() == values.tolist() and not overwritten[0].get().any()


def test_an_array_lent_to_pytorch_outlives_the_work_on_its_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()), emulated_gpu.Gate():
        torch.from_dlpack(cupy.empty(MOST, "uint8")).fill_(1)
    reuse_in_pytorch()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_drops_what_it_inherited_and_cannot_allocate():
    arrays = [MAKERS[library](MIB) for library in ("cupy", "numba", "rmm")]
    resource, context = arrays[2].resource, cuda.current_context()
    child = os.fork()
    if child == 0:
        refusals = 0
        try:
            arrays.clear()
            for allocate in resource.allocate, context.memalloc:
                with pytest.raises(RuntimeError, match="does not survive a fork"):
                    allocate(1)
                refusals += 1
        finally:
            os._exit(refusals)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert live() == 3 * MIB


@pytest.mark.parametrize("module", [tidegate.cupy, tidegate.numba, tidegate.rmm])
@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"budget": "1GiB"}, tidegate.Error, "already installed"),
        ({"budget": 100}, ValueError, "nothing fits"),
        ({"budget": "much"}, ValueError, "budget"),
        ({"devices": 0}, ValueError, "must list"),
        ({"devices": ["cpu"]}, ValueError, "takes only"),
        ({"devices": [-1]}, ValueError, "takes only"),
        ({"devices": ["cuda:2"]}, ValueError, "there are 2 CUDA devices"),
    ],
)
def test_a_refused_call_changes_nothing(module, arguments, kind, message):
    with pytest.raises(kind, match=message):
        module.install_allocator(**arguments)
    assert pool.budget() == BUDGET


def test_an_allocator_that_was_replaced_can_be_installed_again():
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    for device in pools:
        rmm.mr.set_per_device_resource(device, rmm.mr.CudaMemoryResource())
    assert tidegate.cupy.install_allocator() == tidegate.rmm.install_allocator() == pools
    made = [MAKERS["cupy"](MIB), MAKERS["rmm"](MIB)]
    assert live() == len(made) * MIB


# --- CuPy


@pytest.mark.parametrize("kind", ["null", "ptds", "created"])
def test_a_stream_reuses_its_memory_while_it_is_held(kind):
    stream = cupy.cuda.Stream(null=kind == "null", ptds=kind == "ptds", non_blocking=True)
    addresses = set()
    with stream, gate(stream.ptr) as held:
        for _ in range(3):
            array = cupy.empty(MOST, "uint8")
            fill(array.data.ptr, stream.ptr)
            addresses.add(array.data.ptr)
            del array
        assert len(addresses) == 1
        reuse_in_pytorch(held)


def test_a_stream_waits_for_the_library_that_had_its_memory():
    with torch.cuda.stream(torch.cuda.Stream()), emulated_gpu.Gate():
        torch.ones(MOST, dtype=torch.uint8, device="cuda")
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.zeros(MOST, "uint8")
        assert not stream.done
    stream.synchronize()
    assert not array.get().any()


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_stream_may_be_dropped_before_its_array(in_cycle):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        kept = [stream, cupy.zeros(MOST, "uint8")]
    if in_cycle:
        kept.append(kept)
    before = emulated_gpu.calls()
    del stream, kept
    gc.collect()
    assert (emulated_gpu.calls() - before)["cudaStreamDestroy"] == 1
    reuse_in_pytorch()


@pytest.mark.parametrize("old_driver", [False, True])
def test_a_foreign_stream_may_be_destroyed_before_its_array(old_driver, monkeypatch):
    if old_driver:
        find = _driver._find
        monkeypatch.setattr(_driver, "_find", lambda n: n != "cuCtxRecordEvent" and find(n) or None)
    handle = runtime.streamCreateWithFlags(runtime.streamNonBlocking)
    foreign = types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Stream.from_external(foreign):
        array = cupy.zeros(MOST, "uint8")
    runtime.streamDestroy(handle)
    del array
    reuse_in_pytorch()


def test_an_array_of_a_per_thread_stream_may_die_on_another_thread():
    def make():
        with cupy.cuda.Stream.ptds:
            return cupy.zeros(MOST, "uint8")

    array = on_another_thread(make)
    with cupy.cuda.Stream.ptds:
        del array
    reuse_in_pytorch()


def test_a_free_covers_the_stream_that_is_current():
    array = cupy.empty(MOST, "uint8")
    with cupy.cuda.Stream(non_blocking=True) as stream, gate(stream.ptr):
        fill(array.data.ptr, stream.ptr)
        del array
    reuse_in_pytorch()


def test_more_streams_than_proxies_stay_ordered():
    for stream in [cupy.cuda.Stream(non_blocking=True) for _ in range(_pool._MOST_PROXIES + 3)]:
        with stream:
            array = cupy.empty(MOST, "uint8")
            fill(array.data.ptr, stream.ptr, 512)
            del array
    assert len(pool._proxies) <= _pool._MOST_PROXIES + 1


def test_a_graph_keeps_its_temporaries_and_a_free_does_not_break_its_capture():
    dropped = [MAKERS[library](MIB) for library in ("cupy", "numba")]
    result, graph = cupy.zeros(MIB, "uint8"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cupy.cuda.Stream.from_external(torch.cuda.current_stream()) as on:
        temporary = cupy.empty(MIB, "uint8")
        fill(temporary.data.ptr, on.ptr, MIB)
        result.data.copy_from_device_async(temporary.data, MIB)
        del temporary, dropped
        with pytest.raises(RuntimeError, match="Allocate before the capture"):
            rmm.mr.get_current_device_resource().allocate(1, RmmStream(on))
    other = cupy.zeros(MOST, "uint8")
    assert live() // MIB == 7  # PyTorch keeps a few bytes for the graph.
    graph.replay()
    assert result.get().all() and not other.get().any()


@pytest.mark.parametrize("non_blocking", [False, True])
def test_an_array_may_die_while_cupy_captures_its_stream(non_blocking):
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        dropped, result = cupy.zeros(MIB, "uint8"), cupy.zeros(MIB, "uint8")
        stream.begin_capture()
        fill(result.data.ptr, stream.ptr, MIB)
    del dropped
    stream.end_capture().launch(stream)
    assert result.get(stream).all()
    pool.trim()
    assert live() == MIB


BYSTANDERS = {
    "numba": lambda: MAKERS["numba"](MIB),
    "stream": lambda: MAKERS["cupy"](MIB),
    "thread": lambda: on_another_thread(lambda: MAKERS["cupy"](MIB)),
    "trim": pool.trim,
}


@pytest.mark.parametrize("bystander", BYSTANDERS)
@pytest.mark.parametrize("library", ["cupy", "numba"])
@pytest.mark.parametrize("ptds", [False, True])
def test_a_free_during_a_capture_waits_for_its_end(ptds, library, bystander):
    with cupy.cuda.Stream(ptds=ptds, non_blocking=True) as stream:
        dropped, result = MAKERS[library](MIB), cupy.zeros(MIB, "uint8")
        stream.begin_capture()
        fill(result.data.ptr, stream.ptr, MIB)
        del dropped
    with cupy.cuda.Stream(non_blocking=True):
        BYSTANDERS[bystander]()
    stream.end_capture().launch(stream)
    assert result.get(stream).all()
    pool.trim()
    assert live() == MIB


def test_a_stream_may_be_destroyed_after_a_free_during_its_capture():
    resource, stream = rmm.mr.get_current_device_resource(), cupy.cuda.Stream(non_blocking=True)
    address = resource.allocate(MOST, RmmStream(stream))
    fill(address, stream.ptr)
    stream.begin_capture()
    resource.deallocate(address, MOST, RmmStream(stream))
    pool.trim()
    stream.end_capture()
    before = emulated_gpu.calls()
    del stream
    assert (emulated_gpu.calls() - before)["cudaStreamDestroy"] == 1
    pool.trim()
    reuse_in_pytorch()


def test_a_free_that_the_driver_refuses_is_made_later():
    unseen, array = cupy.cuda.Stream(non_blocking=True), cuda.device_array(MIB, "uint8")
    address = pool.allocate(MIB, None)
    unseen.begin_capture()
    with pytest.raises(tidegate.Error, match="cuCtxRecordEvent"):
        pool.free(address, [], whole_gpu=True)
    other = cupy.empty(MIB, "uint8")
    assert live() == 3 * MIB
    with pytest.raises(runtime.CUDARuntimeError, match="Invalidated"):
        unseen.end_capture()
    del array, other
    pool.trim()
    assert live() == 0


def test_a_graph_from_before_the_install_keeps_its_temporaries():
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        result = cupy.zeros(MIB, "uint8")
        stream.begin_capture()
        temporary = cupy.empty(MIB, "uint8")
        fill(temporary.data.ptr, stream.ptr, MIB)
        result.data.copy_from_device_async(temporary.data, MIB)
        del temporary
        graph = stream.end_capture()
    before = emulated_gpu.calls()
    tidegate.cupy.install_allocator()
    assert (emulated_gpu.calls() - before)["cudaFree"] == 0
    graph.launch(stream)
    assert result.get(stream).all()


def test_cupy_shares_with_other_processes_only_what_is_outside_the_pool():
    array = cupy.empty(8)
    with pytest.raises(tidegate.Error, match="IPC cannot export.*using_allocator"):
        runtime.ipcGetMemHandle(array.data.ptr)
    with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
        array = cupy.empty(8)
    assert len(runtime.ipcGetMemHandle(array.data.ptr)) == 64


# --- Numba


def test_numbas_free_covers_every_stream_without_blocking():
    stream, array = cupy.cuda.Stream(non_blocking=True), cuda.device_array(MOST, "uint8")
    with gate(stream.ptr) as held:
        fill(array.gpu_data.device_pointer_value, stream.ptr)
        del array
        assert pool.stats()["pending_bytes"] == MOST
        reuse_in_pytorch(held)


def test_numbas_new_memory_is_ready_for_every_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.ones(MOST, dtype=torch.uint8, device="cuda")
    stream, values = cuda.stream(), numpy.arange(MOST // 8)
    array = cuda.to_device(values, stream=stream)
    assert (array.copy_to_host(stream=stream) == values).all()


def test_numba_cannot_run_far_ahead_of_the_gpu(monkeypatch):
    monkeypatch.setattr(_pool, "_RUN_AHEAD", MIB)
    host_wait, pending = _pool.api.tg_host_wait, []

    def open_and_wait(runtime, point, timeout):
        complete = ctypes.c_int32()
        _pool.api.tg_query(runtime, point, ctypes.byref(complete))
        if not complete.value:
            pending.append(pool.stats()["pending_bytes"])
            held.open()
        host_wait(runtime, point, timeout)

    with gate(0) as held:
        cuda.device_array(MIB, "uint8")
        monkeypatch.setattr(_pool.api, "tg_host_wait", open_and_wait)
        for _ in range(4):
            cuda.device_array(MIB, "uint8")
    assert pending and pending[0] <= 2 * MIB


def test_a_view_keeps_its_array_and_defer_cleanup_its_memory():
    view = cuda.to_device(numpy.arange(64))[8:]
    assert live() == 512 and view.copy_to_host()[0] == 8
    with cuda.defer_cleanup():
        del view
        assert live() == 512
    assert live() == 0


def test_numba_reports_the_budget():
    held = MAKERS["cupy"](MOST)
    assert cuda.current_context().get_memory_info() == (BUDGET - held.nbytes, BUDGET)


def test_numbas_free_memory_leaves_out_what_a_tag_holds():
    with tidegate.torch.tagged("weights"):
        held = torch.empty(MOST, dtype=torch.uint8, device="cuda")
    assert cuda.current_context().get_memory_info() == (BUDGET - held.nbytes, BUDGET)
    tidegate.torch.pause(keep=False)
    assert cuda.current_context().get_memory_info() == (BUDGET, BUDGET)
    tidegate.torch.resume()
    del held
    assert cuda.current_context().get_memory_info() == (BUDGET, BUDGET)
    torch.cuda.empty_cache()


def test_numbas_free_memory_leaves_out_what_a_graph_holds():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.empty(4 * MIB, dtype=torch.uint8, device="cuda").fill_(1)
    free = cuda.current_context().get_memory_info().free
    assert 0 < free <= BUDGET - 4 * MIB
    cuda.device_array(free, dtype="uint8")
    del graph
    gc.collect()
    torch.cuda.empty_cache()


def test_numba_refuses_to_share_the_pools_memory():
    with pytest.raises(tidegate.Error, match="IPC cannot export"):
        cuda.device_array(8)[2:].get_ipc_handle()


def test_closing_numba_leaves_the_other_libraries_their_memory():
    array = cupy.asarray(numpy.arange(9))
    cuda.device_array(MOST, "uint8")
    torch.cuda.synchronize()
    cuda.close()
    assert pool.stats()["reserved_bytes"] < MOST
    assert (
        array.get().tolist() == cuda.to_device(array.get()).copy_to_host().tolist() == [*range(9)]
    )


# --- RMM


def test_rmm_frees_on_another_stream_after_the_first_is_destroyed():
    resource = rmm.mr.get_current_device_resource()
    first, second = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    address = resource.allocate(MOST, RmmStream(first))
    fill(address, first.ptr)
    second.wait_event(first.record())
    del first
    with gate(second.ptr):
        fill(address, second.ptr)
        resource.deallocate(address, MOST, RmmStream(second))
    del second
    reuse_in_pytorch()
