"""gpu-check's `shared`: PyTorch, CuPy and Numba, and RMM if it is there, in one pool on cuda:0."""

import argparse
import gc
import importlib.util
import json
import os
from pathlib import Path

import cupy
import numpy
import tidegate.cupy
import tidegate.numba
import tidegate.torch
import torch
from numba import cuda

MIB = 1 << 20
BUDGET = 64 * MIB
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
    """Each library works on the last one's array, which is dropped while the GPU is far behind."""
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


def check_budget():
    """Each library in turn gets most of the budget, and meanwhile the others run out."""
    size = BUDGET * 3 // 4
    libraries = {
        "PyTorch": (
            lambda: torch.empty(size, dtype=torch.uint8, device="cuda"),
            torch.OutOfMemoryError,
        ),
        "CuPy": (lambda: cupy.empty(size, "uint8"), cupy.cuda.memory.OutOfMemoryError),
        "Numba": (lambda: cuda.device_array(size, "uint8"), cuda.cudadrv.driver.CudaAPIError),
    }
    if HAS_RMM and not EMULATED:
        import rmm

        libraries["RMM"] = lambda: rmm.DeviceBuffer(size=size), MemoryError
    for holder, (make, _) in libraries.items():
        held = make()
        for name, (make_more, out_of_memory) in libraries.items():
            try:
                make_more()
            except out_of_memory:
                continue
            raise AssertionError(f"{name} went past the budget while {holder} held most of it")
        del held
    return list(libraries)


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
    libraries = check_budget()
    gc.collect()
    stats = pool.stats()
    assert stats["live_bytes"] == 0, f"memory was not freed: {stats}"
    assert 0 < stats["peak_reserved_bytes"] <= BUDGET, stats
    print(f"{', '.join(libraries)} shared {stats['peak_reserved_bytes'] // MIB} MiB.")
    if arguments.json:
        arguments.json.write_text(json.dumps({"libraries": libraries, "budget": BUDGET, **stats}))


if __name__ == "__main__":
    main()
