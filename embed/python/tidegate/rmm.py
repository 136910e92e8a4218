"""Makes Tidegate's pool RMM's memory resource, and so cuDF's. See docs/shared-pool.md.

tidegate.rmm.install_allocator("8GiB")
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import rmm

from tidegate import _pool
from tidegate._errors import Error
from tidegate._pool import Pool

__all__ = ["install_allocator"]

# The last that was installed for each GPU. rmm.reinitialize() may have replaced it since.
_resources: dict[int, Any] = {}


def _resource(pool: Pool, pools: dict[int, Pool]) -> Any:
    peers_allowed = False

    # RMM turns the pool's BudgetError, which is a MemoryError, into its own rmm::out_of_memory.
    def allocate(size: int, stream: Any) -> int:
        nonlocal peers_allowed
        _, handle = stream.__cuda_stream__()
        if pool.is_capturing(handle):
            raise Error(
                "Tidegate cannot allocate for RMM while a CUDA graph is captured, since RMM does "
                "not say how long the graph lives. Allocate before the capture"
            )
        if not peers_allowed:
            _pool.allow_peers(pools)
            peers_allowed = True
        return pool.allocate(size, handle)

    # The default argument outlives this module's globals.
    def deallocate(
        address: int, size: int, stream: Any, exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        if not exiting():
            pool.free(address, [stream.__cuda_stream__()[1]])

    resource = rmm.mr.CallbackMemoryResource(allocate, deallocate)
    # Buffers in C++ call the two functions without keeping them alive, even after a reinitialize().
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def install_allocator(
    budget: int | float | str | None = None, *, devices: Sequence[int | str] | None = None
) -> dict[int, Pool]:
    """Makes the pool RMM's resource. Older buffers stay with the resource that made them.

    Args:
        budget: The most that each GPU's pool may hold for all libraries together: bytes, or a size
            such as "8GiB". None keeps the budget that there is.
        devices: By default every visible GPU, each started when it is first used.

    Returns:
        The pools, by the number of their GPU.

    Raises:
        tidegate.Error: There is no GPU, or RMM has this allocator already.
    """
    installed = any(rmm.mr.get_per_device_resource(gpu) is ours for gpu, ours in _resources.items())
    pools = _pool.pools_for("RMM", budget, devices, installed=installed)
    for device, pool in pools.items():
        _resources[device] = _resource(pool, pools)
        rmm.mr.set_per_device_resource(device, _resources[device])
    return dict(pools)
