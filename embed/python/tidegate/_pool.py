"""A GPU's pool as CuPy, Numba and RMM use it.

Their streams may be destroyed at any time, so the runtime is told of none but the legacy stream.
For each of the others it sees a proxy, which is a stream of its own. An allocation makes the
library's stream wait for the proxy, and a free makes the proxy wait for the library's stream. So a
stream is touched only in a call that names it, and it reuses what it has freed at once.

A free whose streams are unknown, or may be gone, makes a proxy wait for the whole GPU. That does
not block the host. The memory is then pending, and any library's allocation can wait for it.

No event may be recorded for a free during a graph's capture, so that free is postponed. The
capturing stream may be gone by the time anyone could ask it whether the capture has ended. So a
stream of our own, its witness, joins the capture with no work, and is asked in its place.

Nothing here takes a lock, because the garbage collector may start a free inside any other call.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
from collections.abc import Collection, Iterable, Sequence

from tidegate import _abi, _c, _driver, _runtime
from tidegate._c import api
from tidegate._driver import LEGACY_STREAM, NULL_STREAM, PER_THREAD_STREAM
from tidegate._errors import BudgetError, Error

_STATS = "live", "pending", "reserved", "peak_live", "peak_reserved"
_LEGACY = {NULL_STREAM, LEGACY_STREAM}
# Streams beyond this many share proxies, which only adds waits between them.
_MOST_PROXIES = 32
# An allocation with no stream cannot reuse pending memory, so a host that runs ahead of the GPU
# would fill it. Such allocations wait once about twice this many bytes are pending.
_RUN_AHEAD = 128 << 20


def _identity(stream: int) -> tuple[int, int | None]:
    """The per-thread handle names a different stream on each thread."""
    return stream, threading.get_ident() if stream == PER_THREAD_STREAM else None


class Pool:
    """The pool that serves a GPU. All the libraries that are installed on it share it."""

    def __init__(self, device: int, runtime: _runtime.Runtime) -> None:
        self.runtime = runtime
        self._device = device
        self._process = os.getpid()
        self._proxies: dict[int | None, int] = {}
        self._slots: dict[tuple[int, int | None], int] = {}
        self._witnesses: dict[tuple[int, int | None], int] = {}
        # The addresses whose free could not record its events. They wait for the whole GPU later.
        self._postponed: collections.deque[int] = collections.deque()
        # The bytes allocated with no stream since the point was recorded.
        self._ahead = 0
        self._checkpoint = 0

    def stats(self) -> dict[str, int]:
        """Bytes as requested (live), freed but still in use (pending), and held (reserved)."""
        stats = self.runtime.pool_stats()
        return {f"{name}_bytes": getattr(stats, name) for name in _STATS}

    def budget(self) -> int:
        """The most that it may hold, or 0 if there is no limit."""
        return int(self.runtime.pool_stats().budget)

    def reset_peaks(self) -> None:
        api.tg_pool_reset_peaks(self.runtime, -1)

    def trim(self) -> None:
        """Gives free memory back to the system, if no work can use it after a millisecond."""
        self._free_postponed()
        self.runtime.trim()

    # The rest is for the modules that install it.

    @functools.cached_property
    def _context(self) -> _driver.Context:
        return _driver.Context(self._device)

    def _proxy(self, stream: int | None) -> int:
        """The runtime's stream that stands for a library's, or with None for the whole GPU."""
        if stream in _LEGACY:
            return NULL_STREAM
        slot = None
        if stream is not None:
            known = self._slots
            slot = known.setdefault(_identity(stream), len(known) % _MOST_PROXIES)
        if slot not in self._proxies:
            created = _c.Pointer()
            api.tg_stream_create(self.runtime, -1, b"proxy", ctypes.byref(created))
            self._proxies.setdefault(slot, created.value or 0)
        return self._proxies[slot]

    def is_inherited(self) -> bool:
        """Whether this is the child of a fork, in which CUDA must not be called."""
        return os.getpid() != self._process

    def require_own_process(self) -> None:
        if self.is_inherited():
            raise Error(
                "CUDA does not survive a fork. Start the process with the method "
                '"spawn", and install the allocator there'
            )

    def is_capturing(self, stream: int) -> bool:
        """Whether the stream is in a graph's capture. The legacy stream never is."""
        self.require_own_process()
        return stream not in _LEGACY and bool(self._capturing([stream]))

    def _capturing(self, streams: Iterable[int]) -> list[int]:
        """Those that are in a capture. Here the legacy stream stands for all blocking streams."""
        with self._context:
            return list(filter(self._context.is_capturing, streams))

    def _pytorch_stream(self) -> tuple[int, ...]:
        """Its current stream, unless that is the default one."""
        cuda = sys.modules.get("torch.cuda")
        if cuda is None or not getattr(cuda, "is_initialized", bool)():
            return ()
        stream = cuda.current_stream(self._device).cuda_stream
        return () if stream == NULL_STREAM else (stream,)

    def _streams_that_may_capture(self) -> list[int]:
        """Those to ask before a wait for the whole GPU, which would break any stream's capture."""
        streams = [NULL_STREAM, *self._pytorch_stream(), *self._witnesses.copy().values()]
        if current := getattr(sys.modules.get("cupy.cuda"), "get_current_stream", None):
            streams.append(current(self._device).ptr)
        return streams

    def allocate(self, size: int, stream: int | None) -> int:
        """Memory for later work on the stream, which must not be capturing, or with None on any.

        Raises:
            BudgetError: It does not fit, even after a collection of garbage.
        """
        self._free_postponed()
        try:
            return self._allocate(size, stream)
        except BudgetError:
            gc.collect()
        self._empty_pytorchs_cache()
        return self._allocate(size, stream)

    def _empty_pytorchs_cache(self) -> None:
        """The allocator for PyTorch keeps back what external streams and dead MemPools freed."""
        cuda = sys.modules.get("torch.cuda") if "tidegate.torch" in sys.modules else None
        if cuda and cuda.is_initialized() and not self._capturing(self._streams_that_may_capture()):
            cuda.empty_cache()

    def _allocate(self, size: int, stream: int | None) -> int:
        address = _c.Pointer()
        if not 0 <= size < 1 << 63:
            raise BudgetError(f"no GPU has {size} bytes")
        if stream is None:
            self._limit_run_ahead(size)
            api.tg_pool_allocate_sync(self.runtime, size, ctypes.byref(address))
            return address.value or 0
        proxy = self._proxy(stream)
        api.tg_pool_allocate(self.runtime, size, proxy, ctypes.byref(address))
        if proxy != NULL_STREAM:
            try:
                with self._context:
                    self._context.make_wait(stream, proxy)
            except BaseException:
                api.tg_pool_free_sync(self.runtime, address)
                raise
        return address.value or 0

    def _limit_run_ahead(self, size: int) -> None:
        self._ahead += size
        if self._ahead >= _RUN_AHEAD:
            point = ctypes.c_uint64()
            api.tg_record(self.runtime, self._proxy(None), ctypes.byref(point))
            earlier, self._checkpoint, self._ahead = self._checkpoint, point.value, 0
            api.tg_host_wait(self.runtime, earlier, -1)

    def free(self, address: int, streams: Collection[int], *, whole_gpu: bool = False) -> None:
        """Frees after the work so far on the streams, which must exist, or on the whole GPU.

        It also covers PyTorch's current stream, on which an array that was lent to PyTorch was most
        likely used.
        """
        if address == 0 or self.is_inherited():
            return
        users = {*streams, *self._pytorch_stream()}
        if users <= _LEGACY and not whole_gpu:
            api.tg_pool_free(self.runtime, address, NULL_STREAM)
            return
        proxies = None
        try:
            asked = users.union(self._streams_that_may_capture()) if whole_gpu else users
            if capturing := self._capturing(asked):
                self._witness(capturing)
            else:
                proxies = self._proxies_after([None] if whole_gpu else users)
        finally:
            if proxies is None:  # There is a capture, or the driver failed.
                self._postponed.append(address)
        if proxies is not None:
            self._free_after(address, proxies)

    def _witness(self, capturing: Iterable[int]) -> None:
        """Forks each stream's capture to its witness and joins it again, which adds no node."""
        with self._context:
            for stream in {*capturing} - _LEGACY - {*self._witnesses.copy().values()}:
                key = _identity(stream)
                if key not in self._witnesses:
                    self._witnesses.setdefault(key, self._context.new_stream())
                witness = self._witnesses[key]
                if not self._context.is_capturing(witness):
                    # This fails if the capture is broken already, which its owner will be told.
                    with contextlib.suppress(Error):
                        self._context.make_wait(witness, stream)
                        self._context.make_wait(stream, witness)

    def _proxies_after(self, streams: Iterable[int | None]) -> list[int]:
        """Makes each stream's proxy wait for the stream's work so far, and returns the proxies."""
        proxies = []
        for stream in streams:
            proxies.append(proxy := self._proxy(stream))
            if proxy != NULL_STREAM:
                with self._context:
                    self._context.make_wait(proxy, stream)
        return proxies

    def _free_after(self, address: int, proxies: Iterable[int]) -> None:
        for proxy in proxies:
            api.tg_pool_record_stream(self.runtime, address, -1, proxy)
        api.tg_pool_free_sync(self.runtime, address)

    def _free_postponed(self) -> None:
        if not self._postponed or self.is_inherited():
            return
        # They are taken first, since the wait below does not cover what is postponed after it.
        taken = []
        try:
            with contextlib.suppress(IndexError):
                while True:
                    taken.append(self._postponed.popleft())
            # An error here is not the caller's, whose own call will report a failed GPU.
            with contextlib.suppress(Error):
                if not self._capturing(self._streams_that_may_capture()):
                    proxies = self._proxies_after([None])
                    while taken:
                        self._free_after(taken.pop(), proxies)
        finally:
            self._postponed.extend(taken)

    def holds(self, address: int) -> bool:
        """Whether the address is in memory that the pool has mapped."""
        start, size = _c.Pointer(), ctypes.c_uint64()
        api.tg_pool_range(self.runtime, -1, ctypes.byref(start), ctypes.byref(size))
        return 0 <= address - (start.value or 0) < size.value


# By process and GPU. They are never dropped, because arrays outlive the interpreter.
_pools: dict[tuple[int, int], Pool] = {}


def _choose(devices: Sequence[int | str] | None) -> list[int]:
    if devices is not None and (isinstance(devices, int | str) or not devices):
        raise ValueError(f"devices is {devices!r}, but must list the GPUs to serve, as [0] does")
    chosen = []
    for device in devices or ():
        number = str(device).removeprefix("cuda:")
        if not (number.isascii() and number.isdigit()):
            raise ValueError(f'devices has {device!r}, but takes only numbers and "cuda:N"')
        chosen.append(int(number))
    count = _driver.device_count()
    for index in chosen:
        if index >= count:
            raise ValueError(f"devices has cuda:{index}, but there are {count} CUDA devices")
    return chosen or list(range(count))


def pools_for(
    library: str,
    budget: int | float | str | None,
    devices: Sequence[int | str] | None,
    *,
    installed: bool,
) -> dict[int, Pool]:
    """Checks the arguments of an install_allocator(), and sets the pools' budget."""
    limit = _runtime.parse_budget(budget)
    chosen = _choose(devices)
    if installed:
        raise Error(f"the allocator is already installed for {library}")
    pools = {}
    for index in chosen:
        runtime = _runtime.allocators_runtime(f"cuda:{index}")
        runtime.serve_allocators(limit)
        pools[index] = _pools.setdefault((os.getpid(), index), Pool(index, runtime))
    return pools


def allow_peers(pools: dict[int, Pool]) -> None:
    """Lets each started GPU's kernels use the others' pools, where the hardware allows it.

    The libraries call cudaDeviceEnablePeerAccess(), which does not cover mapped memory.
    """
    started = _driver.started_devices()
    for owner in pools.keys() & started:
        for peer in started:
            status = _c.library.tg_pool_enable_peer_access(pools[owner].runtime, -1, peer)
            if status != _abi.TG_FAILED_PRECONDITION:
                _c.check(status)


def refuse_ipc(pools: dict[int, Pool], address: int, remedy: str) -> None:
    """Raises if the address is in one of the pools."""
    if any(pools[index].holds(address) for index in pools.keys() & _driver.started_devices()):
        raise Error(
            "CUDA's IPC cannot export the memory of Tidegate's pool, which is mapped. " + remedy
        )
