"""How much of the host's memory there is, and how much an offloaded model may take."""

import ctypes
import mmap
import os
from ctypes import c_uint64
from typing import NamedTuple

from torch import Tensor

from tidegate import _c
from tidegate._c import api
from tidegate._runtime import runtime_of
from tidegate.torch._memory import data_address


class HostOptions(NamedTuple):
    """Where homes are: in memory up to a limit, and then in a spill file."""

    limit: int
    spill_dir: str | None
    #: Whether other models count against the same limit.
    shared: bool


def release_freed_memory() -> None:
    """Gives the memory of freed CPU tensors back to the system, whichever allocator had them."""
    runtime_of("host").trim()
    # The C library keeps it, and seldom uses it again, because it is aligned.
    ctypes.CDLL(None).malloc_trim(0)


def page_out_if_mapped(copied: Tensor) -> None:
    """Takes a vector of bytes. A mapped checkpoint stays in memory until its last tensor goes."""
    if copied.is_cpu and not copied.untyped_storage().resizable():
        address, madv_pageout = data_address(copied) + int(copied.storage_offset()), 21
        head = address % mmap.PAGESIZE
        pages = _c.Pointer(address - head), ctypes.c_size_t(copied.nbytes + head)
        ctypes.CDLL(None).madvise(*pages, madv_pageout)


class FreedMemory:
    """Releases it now and then, in a loop that leaves a freed tensor behind in each round."""

    def __init__(self) -> None:
        self._size = 0

    def add(self, size: int) -> None:
        self._size += size
        if self._size >= 16 << 20:
            self._size = 0
            release_freed_memory()


def available_memory() -> int:
    """What this process can still allocate, within the container's limit."""
    available = c_uint64()
    api.tg_host_memory(None, ctypes.byref(available))
    return available.value


def default_host_budget() -> int:
    """Half of this process's share, since each rank on a machine has homes of its own."""
    limit = c_uint64()
    api.tg_host_memory(ctypes.byref(limit), None)
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return limit.value // (max(int(ranks), 1) if ranks.isdecimal() else 1) // 2


# By process and limit. A forked child cannot use its parent's.
_shared: dict[tuple[int, int], _c.Handle] = {}


def shared_homes(memory_limit: int) -> _c.Handle:
    """A set with no homes of its own, for the limit that models with no `host_budget` share."""
    key = os.getpid(), memory_limit
    return _shared.get(key) or _shared.setdefault(key, _c.Handle("homes", memory_limit, None))
