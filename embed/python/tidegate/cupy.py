"""Makes Tidegate's pool CuPy's allocator. See docs/shared-pool.md.

tidegate.cupy.install_allocator("8GiB")
"""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import cupy

from tidegate import _driver, _pool
from tidegate._driver import LEGACY_STREAM, NULL_STREAM, PER_THREAD_STREAM
from tidegate._errors import BudgetError
from tidegate._pool import Pool

__all__ = ["install_allocator"]


class _Allocator:
    def __init__(self, pools: dict[int, Pool]) -> None:
        self._pools = pools
        self._earlier = cupy.cuda.get_allocator()
        self._in_pool = cupy.cuda.PythonFunctionAllocator(self._allocate, self._free).malloc
        self._devices_seen: set[int] = set()
        # The stream and thread of each allocation. This keeps a stream of CuPy's from being
        # destroyed, which a reference from the array would not do if both were in one cycle.
        self._origins: dict[int, tuple[Any, threading.Thread]] = {}

    def __call__(self, size: int) -> Any:
        device = cupy.cuda.get_device_id()
        pool = self._pools.get(device)
        # A graph uses its temporaries at every launch, and CuPy does not say when it is gone.
        if pool is None or pool.is_capturing(cupy.cuda.get_current_stream(device).ptr):
            with _driver.RelaxedCapture():
                memory = self._earlier(size)
        else:
            memory = self._in_pool(size)
        if device not in self._devices_seen:
            _pool.allow_peers(self._pools)
            self._devices_seen.add(device)
        return memory

    def _allocate(self, size: int, device: int) -> int:
        pool, stream = self._pools[device], cupy.cuda.get_current_stream(device)
        try:
            address = pool.allocate(size, stream.ptr)
        except BudgetError as error:
            reserved = pool.stats()["reserved_bytes"]
            raise cupy.cuda.memory.OutOfMemoryError(size, reserved, pool.budget()) from error
        self._origins[address] = stream, threading.current_thread()
        return address

    # The default argument outlives this module's globals.
    def _free(
        self, address: int, device: int, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if exiting():
            return
        stream, thread = self._origins.pop(address)
        pool = self._pools[device]
        if pool.is_inherited():
            return
        current = cupy.cuda.get_current_stream(device)
        if stream.ptr == PER_THREAD_STREAM:
            reachable = thread is threading.current_thread()
        else:
            # A Stream that wraps another library's has no device, and may have been destroyed.
            owned = isinstance(stream, cupy.cuda.Stream) and stream.device_id >= 0
            reachable = owned or stream is current or stream.ptr in (NULL_STREAM, LEGACY_STREAM)
        if reachable:
            pool.free(address, [stream.ptr, current.ptr])
        else:
            pool.free(address, [current.ptr], whole_gpu=True)


def _explain_ipc(pools: dict[int, Pool]) -> None:
    """The driver would say only that the argument is invalid."""
    export = cupy.cuda.runtime.ipcGetMemHandle

    @functools.wraps(export)
    def refuse_or_export(address: int) -> Any:
        remedy = "Share a copy made under cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc)"
        _pool.refuse_ipc(pools, address, remedy)
        return export(address)

    cupy.cuda.runtime.ipcGetMemHandle = refuse_or_export


def install_allocator(
    budget: int | float | str | None = None, *, devices: Sequence[int | str] | None = None
) -> dict[int, Pool]:
    """Makes the pool CuPy's allocator. Older arrays stay with the allocator that made them.

    Args:
        budget: The most that each GPU's pool may hold for all libraries together: bytes, or a size
            such as "8GiB". None keeps the budget that there is.
        devices: By default every visible GPU, each started when it is first used.

    Returns:
        The pools, by the number of their GPU.

    Raises:
        tidegate.Error: There is no GPU, or CuPy has this allocator already.
    """
    installed = isinstance(cupy.cuda.get_allocator(), _Allocator)
    pools = _pool.pools_for("CuPy", budget, devices, installed=installed)
    # The earlier pool keeps its free blocks, since a captured graph's temporaries are among them.
    cupy.cuda.set_allocator(_Allocator(pools))
    _explain_ipc(pools)
    return dict(pools)
