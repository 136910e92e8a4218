"""Makes Tidegate's pool the memory manager of Numba's CUDA target. See docs/shared-pool.md.

tidegate.numba.install_allocator("8GiB")
"""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from tidegate import _pool
from tidegate._errors import BudgetError
from tidegate._pool import Pool

__all__ = ["install_allocator"]

_pools: dict[int, Pool] = {}


class _Manager(driver.NumbaCUDAMemoryManager):  # type: ignore[misc]
    """Numba's own manager keeps host memory, managed memory and the GPUs that have no pool.

    Numba names no stream, and counts on cuMemAlloc() and cuMemFree(): new memory is ready for every
    stream, and a free follows the work on all of them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._peers_allowed = False
        self._deferring = 0
        self._deferred: list[int] = []

    def memalloc(self, size: int) -> Any:
        pool = _pools.get(self.context.device.id)
        if pool is not None:
            pool.require_own_process()
        if not self._peers_allowed:
            _pool.allow_peers(_pools)
            self._peers_allowed = True
        if pool is None:
            return super().memalloc(size)
        try:
            address = pool.allocate(size, None)
        except BudgetError as error:
            code = driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY
            raise driver.CudaAPIError(code, f"{code.name}. Tidegate: {error}") from None
        return cuda.MemoryPointer(
            weakref.proxy(self.context),
            ctypes.c_void_p(address) if address else driver.binding.CUdeviceptr(0),
            size,
            finalizer=functools.partial(self._free, pool, address),
        )

    def _free(self, pool: Pool, address: int) -> None:
        if self._deferring:
            self._deferred.append(address)
        else:
            pool.free(address, [], whole_gpu=True)

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        self._deferring += 1
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferring -= 1
            while self._deferred and not self._deferring:
                self._free(_pools[self.context.device.id], self._deferred.pop())

    def get_ipc_handle(self, memory: Any) -> Any:
        remedy = "Make the array before install_allocator(), or send its copy_to_host()"
        _pool.refuse_ipc(_pools, memory.device_pointer_value or 0, remedy)
        return super().get_ipc_handle(memory)

    def get_memory_info(self) -> Any:
        """With a budget, that is the total."""
        free, total = super().get_memory_info()
        if (pool := _pools.get(self.context.device.id)) is not None:
            used, releasable = pool.runtime.budget_usage()
            total = min(total, pool.budget() or total)
            free = min(free, max(total - used, 0)) + releasable
        return driver.MemoryInfo(free=free, total=total)


def _keep_contexts() -> None:
    """cuda.close() would destroy the GPU's context, and with it the pool under every library."""
    destroy = driver.Device.reset

    @functools.wraps(destroy)
    def reset(device: Any) -> None:
        if device.id not in _pools:
            destroy(device)
        elif (context := device.primary_context) is not None:
            context.push()
            try:
                context.reset()
            finally:
                context.pop()
            _pools[device.id].trim()

    driver.Device.reset = reset


def _hook(pools: dict[int, Pool]) -> None:
    _pools.update(pools)
    cuda.set_memory_manager(_Manager)
    _keep_contexts()
    # That was for new contexts. One that exists has made its manager already.
    for device in driver.driver.list_devices():
        if (context := device.primary_context) is None:
            continue
        earlier, manager = context.memory_manager, _Manager(context=context)
        if isinstance(earlier, cuda.HostOnlyCUDAMemoryManager):
            manager.allocations, manager.deallocations = earlier.allocations, earlier.deallocations
        manager.earlier = earlier  # It may own the older arrays' memory.
        context.memory_manager = manager


def install_allocator(
    budget: int | float | str | None = None, *, devices: Sequence[int | str] | None = None
) -> dict[int, Pool]:
    """Makes the pool Numba's allocator. Older arrays stay with the manager that made them.

    Args:
        budget: The most that each GPU's pool may hold for all libraries together: bytes, or a size
            such as "8GiB". None keeps the budget that there is.
        devices: By default every visible GPU, each started when it is first used.

    Returns:
        The pools, by the number of their GPU.

    Raises:
        tidegate.Error: There is no GPU, or Numba has this allocator already.
    """
    pools = _pool.pools_for("Numba", budget, devices, installed=bool(_pools))
    _hook(pools)
    return pools
