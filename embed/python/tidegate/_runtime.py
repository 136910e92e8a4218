"""One runtime for each device, which the allocators, the offloader and the optimizer share."""

import ctypes
import os
import threading

from tidegate import _abi, _c
from tidegate._c import api
from tidegate._errors import Error

# On the host the granule is a page, so that an offloader can serve a small model. The runtime's own
# pool grows by huge pages all the same. PyTorch's CUDA allocator aligns to 512 bytes.
_HOST_OPTIONS = {"granule": 4 << 10, "pool_granule": 2 << 20, "separate_small_blocks": 1}
_CUDA_OPTIONS = {"alignment": 512, "separate_small_blocks": 1}
_POOL_GRANULE = 2 << 20


def parse_budget(budget: int | float | str | None) -> int:
    """The bytes in the argument of an install_allocator(), or 0 for None."""
    limit = 0 if budget is None else _c.size("budget", budget)
    if budget is not None and limit < _POOL_GRANULE:
        raise ValueError(
            f"budget is {limit} bytes, in which nothing fits: a pool grows by 2 MiB at a time. "
            "For no limit, give None."
        )
    return limit


class Runtime(_c.Handle):
    """A device's pool and ordering service, for a framework that never destroys its streams."""

    def __init__(self, device: str, *, tracer: _c.Handle | None = None) -> None:
        options = _abi.tg_runtime_options(
            device=_c.text(device),
            foreign_streams=_abi.TG_IMPORT_LAZY,
            tracer=tracer and tracer._as_parameter_,
            **(_HOST_OPTIONS if device == "host" else _CUDA_OPTIONS),
        )
        super().__init__("runtime", ctypes.byref(options))
        self._key = os.getpid(), device

    def granule(self) -> int:
        info = _abi.tg_device_info()
        api.tg_runtime_device(self, ctypes.byref(info))
        return int(info.granule)

    def set_budget(self, budget: int) -> None:
        api.tg_pool_set_budget(self, -1, budget)

    def serve_allocators(self, budget: int) -> None:
        """Makes this the runtime of its device's allocators, which all have this one budget.

        A budget of 0 keeps the one that another allocator has given.
        """
        if _serving.get(self._key) is not self and self._key in _joined:
            raise Error(
                f"the pool of {self._key[1]} serves another library already, and cannot be traced "
                "from now on. Call install_allocator(trace=True) for PyTorch first"
            )
        if budget != 0:
            self.set_budget(budget)
        api.tg_pool_expect_undeclared_uses(self, -1)
        _serving[self._key] = self

    def pool_stats(self) -> _abi.tg_memory_stats:
        stats = _abi.tg_memory_stats()
        api.tg_pool_stats(self, -1, ctypes.byref(stats))
        return stats

    def budget_usage(self) -> tuple[int, int]:
        """What the pool and its tags hold, and how much of that they could give back."""
        used, releasable = ctypes.c_uint64(), ctypes.c_uint64()
        api.tg_pool_budget_usage(self, -1, ctypes.byref(used), ctypes.byref(releasable))
        return used.value, releasable.value

    def trim(self) -> None:
        """Gives the pool's free memory back to the system."""
        api.tg_pool_trim(self, -1, None)


# By process and device. A runtime's threads do not survive a fork, so a child opens its own.
_shared: dict[tuple[int, str], Runtime] = {}
# The same for the allocators, whose runtime is another one if it is traced. It cannot change once
# allocators_runtime() has given it out.
_serving: dict[tuple[int, str], Runtime] = {}
_joined: set[tuple[int, str]] = set()
_opening = threading.Lock()


def _renew_lock() -> None:
    """The thread that held it at the fork is not in the child."""
    global _opening
    _opening = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def runtime_of(device: str, tracer: _c.Handle | None = None) -> Runtime:
    """This process's runtime for "host" or "cuda:N", which is never closed. Thread-safe.

    A tracer wraps the backend, so with one this is a new runtime, which lasts while it is held.
    """
    if tracer is not None:
        return Runtime(device, tracer=tracer)
    key = os.getpid(), device
    with _opening:
        if key not in _shared:
            _shared[key] = Runtime(device)
        return _shared[key]


def allocators_runtime(device: str) -> Runtime:
    """The runtime from whose pool PyTorch's allocator is served, now or once it is installed."""
    key = os.getpid(), device
    runtime = _serving.setdefault(key, _serving.get(key) or runtime_of(device))
    _joined.add(key)
    return runtime
