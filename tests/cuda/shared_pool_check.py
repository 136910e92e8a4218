"""gpu-check's `shared`: PyTorch, CuPy and Numba, and RMM if it is there, in one pool on cuda:0."""

import argparse
import functools
import gc
import importlib.util
import itertools
import json
import os
from pathlib import Path

import cupy
import numpy
import tidegate.cupy
import tidegate.numba
import tidegate.torch
import torch
from cupy.cuda import runtime
from numba import cuda

MIB = 1 << 20
BUDGET = 64 * MIB
# Two blocks of this size do not fit, so the second must reuse the middle of the first.
MOST = BUDGET * 3 // 4
VALUES = MIB
ROUNDS = 24
# The emulated GPU runs no kernel of CuPy's or Numba's, and none of RMM's own CUDA calls.
EMULATED = "TIDEGATE_EMULATED_GPU" in os.environ
HAS_RMM = importlib.util.find_spec("rmm") is not None


@cuda.jit
def add_one(to, source):
    index = cuda.grid(1)
    if index < to.size:
        to[index] = source[index] + 1


def cupy_step(tensor):
    source = cupy.from_dlpack(tensor)
    if not EMULATED:
        return source + 1
    result = cupy.empty_like(source)
    result.data.copy_from_device_async(source.data, source.nbytes)
    return result


def numba_step(array, stream):
    source = cuda.from_cuda_array_interface(array.__cuda_array_interface__, array, sync=False)
    result = cuda.device_array(source.shape, source.dtype, stream=stream)
    if EMULATED:
        result.copy_to_device(source, stream=stream)
    else:
        add_one[VALUES // 256, 256, stream](result, source)
    return result


def check_pipeline():
    """Each library works on the last one's array."""
    side, in_cupy, in_numba = (
        torch.cuda.Stream(),
        cupy.cuda.Stream(non_blocking=True),
        cuda.stream(),
    )
    results = [cuda.pinned_array(VALUES, numpy.int32) for _ in range(ROUNDS)]
    for number, result in enumerate(results):
        with torch.cuda.stream(side), in_cupy:
            torch.cuda._sleep(2_000_000)
            tensor = torch.full((VALUES,), number, dtype=torch.int32, device="cuda")
            array = cupy_step(tensor)
            done = in_cupy.record()
            cupy.cuda.runtime.streamWaitEvent(side.cuda_stream, done.ptr)
            cupy.cuda.runtime.streamWaitEvent(int(in_numba), done.ptr)
            numba_step(array, in_numba).copy_to_host(result, stream=in_numba)
            # Memory goes back to the stream that it came from, so that must follow its last use.
            read = cupy.cuda.Event()
            cupy.cuda.runtime.eventRecord(read.ptr, int(in_numba))
            in_cupy.wait_event(read)
            del tensor, array
    torch.cuda.synchronize()
    for number, result in enumerate(results):
        assert (result == number + (0 if EMULATED else 2)).all(), f"round {number} is wrong"


@functools.cache
def stream_of(library, role):
    """A stream of the library's own if it is PyTorch, and otherwise one of CuPy's."""
    return torch.cuda.Stream() if library == "PyTorch" else cupy.cuda.Stream(non_blocking=True)


def handle(stream):
    return stream.__cuda_stream__()[1]


def pytorch_block(stream):
    with torch.cuda.stream(stream):
        return torch.empty(MOST, dtype=torch.uint8, device="cuda")


def cupy_block(stream):
    with stream:
        return cupy.empty(MOST, "uint8")


def rmm_block(stream):
    import rmm
    from rmm.pylibrmm.stream import Stream

    return rmm.DeviceBuffer(size=MOST, stream=Stream(stream))


# How each library allocates most of the budget for a stream, and its error if it cannot.
LIBRARIES = {
    "PyTorch": (pytorch_block, torch.OutOfMemoryError),
    "CuPy": (cupy_block, cupy.cuda.memory.OutOfMemoryError),
    "Numba": (lambda _: cuda.device_array(MOST, "uint8"), cuda.cudadrv.driver.CudaAPIError),
}
if HAS_RMM and not EMULATED:
    LIBRARIES["RMM"] = rmm_block, MemoryError


def check_budget():
    """Each library in turn gets most of the budget, and meanwhile the others run out."""
    for holder, (make, _) in LIBRARIES.items():
        held = make(stream_of(holder, "user"))
        for name, (make_more, out_of_memory) in LIBRARIES.items():
            try:
                make_more(stream_of(name, "reuser"))
            except out_of_memory:
                continue
            raise AssertionError(f"{name} went past the budget while {holder} held most of it")
        del held


def filled_block(library, value, stream):
    """Returns the block and its address."""
    block = LIBRARIES[library][0](stream)
    address = block.__cuda_array_interface__["data"][0]
    runtime.memsetAsync(address, value, MOST, handle(stream))
    return block, address


def check_reuse(user, reuser):
    """One library drops a block before its stream has read it, and another overwrites it at once.

    Only the pool orders the two streams.
    """
    held, unordered = stream_of(user, "user"), stream_of(reuser, "reuser")
    result = cuda.pinned_array(MIB, numpy.uint8)
    for cycles in (50_000_000, 500_000_000, 5_000_000_000):
        result[:] = 0
        block, address = filled_block(user, 1, held)
        read = address + MOST // 2
        with torch.cuda.stream(torch.cuda.ExternalStream(handle(held))):
            torch.cuda._sleep(cycles)
        runtime.memcpyAsync(result.ctypes.data, read, MIB, runtime.memcpyDeviceToHost, handle(held))
        was_held = runtime.streamQuery(handle(held)) != 0
        del block
        block, address = filled_block(reuser, 2, unordered)
        torch.cuda.synchronize()
        del block
        assert address <= read <= address + MOST - MIB, f"{reuser} did not reuse {user}'s block"
        assert (result == 1).all(), f"{reuser} overwrote a block that {user} had yet to read"
        if was_held:
            return
    raise AssertionError(f"{user}'s stream was never behind the host, so nothing was checked")


def check_capture(pool):
    """Frees during a capture leave it valid, and take effect after it."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        dropped = [cupy.empty(MIB, "uint8"), cuda.device_array(MIB, "uint8")]
        result = cupy.zeros(MIB, "uint8")
        stream.begin_capture()
        runtime.memsetAsync(result.data.ptr, 1, MIB, stream.ptr)
        del dropped
    pool.trim()
    graph = stream.end_capture()
    graph.launch(stream)
    assert result.get(stream).all(), "the graph did not run"
    pool.trim()
    assert pool.stats()["live_bytes"] == MIB, f"the frees were lost: {pool.stats()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="where to write the figures")
    arguments = parser.parse_args()
    pool = tidegate.cupy.install_allocator(BUDGET, devices=[0])[0]
    tidegate.torch.install_allocator(devices=[0])
    tidegate.numba.install_allocator(devices=[0])
    if HAS_RMM:
        importlib.import_module("tidegate.rmm").install_allocator(devices=[0])
    else:
        print("RMM is not installed, and is left out.")

    check_pipeline()
    libraries = list(LIBRARIES)
    check_budget()
    for user, reuser in itertools.product(libraries, repeat=2):
        check_reuse(user, reuser)
    check_capture(pool)
    gc.collect()
    stats = pool.stats()
    assert stats["live_bytes"] == 0, f"memory was not freed: {stats}"
    assert 0 < stats["peak_reserved_bytes"] <= BUDGET, stats
    print(f"{', '.join(libraries)} shared {stats['peak_reserved_bytes'] // MIB} MiB.")
    if arguments.json:
        arguments.json.write_text(json.dumps({"libraries": libraries, "budget": BUDGET, **stats}))


if __name__ == "__main__":
    main()
