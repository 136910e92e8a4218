"""Where weights, their gradients and an optimizer's state live while they are off the device."""

import ctypes
import os
from collections.abc import Callable
from ctypes import c_uint64

import torch
from torch import Tensor

from tidegate import _c
from tidegate._abi import tg_home_info
from tidegate._c import Pointer, api
from tidegate._runtime import runtime_of
from tidegate.torch._memory import CPU, Geometry, borrow, tag, tag_of


def release_freed_memory() -> None:
    """Gives the memory of freed CPU tensors back to the system, whichever allocator had them."""
    runtime_of("host").trim()
    # The C library keeps it, and seldom uses it again, because it is aligned.
    ctypes.CDLL(None).malloc_trim(0)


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


class Home(_c.Handle):
    """The tag of a storage that is a mapped home. It must not keep that storage alive."""

    def __init__(self, homes: "Homes", info: tg_home_info) -> None:
        super().__init__("home", homes, ctypes.byref(info))
        self.homes = homes
        address = Pointer()
        api.tg_home_address(self, ctypes.byref(address))
        self.address = address.value or 0
        #: For one that an offloader has, takes what was written to it.
        self.take_writes: Callable[[], None] | None = None


class Homes(_c.Handle):
    """Host memory up to a limit, and then a spill file."""

    def __init__(
        self,
        memory_limit: int,
        spill_dir: str | os.PathLike[str] | None,
        within: "Homes | None" = None,
    ) -> None:
        """Its memory also counts against the limit of `within`."""
        if within is None:
            super().__init__("homes", memory_limit, _c.text(spill_dir))
        else:
            super().__init__("homes", within, memory_limit, _c.text(spill_dir), how="open_within")
        self._untrimmed = 0

    def note_put_away(self, size: int) -> None:
        """What goes home often leaves a copy of that size behind, which has been freed."""
        self._untrimmed += size
        if self._untrimmed >= 16 << 20:
            self._untrimmed = 0
            release_freed_memory()

    def _open(self, info: tg_home_info) -> torch.UntypedStorage:
        home = Home(self, info)
        storage, _ = borrow(home.address, info.size, CPU, home)
        tag(storage, home)
        return storage

    def copy_of(
        self, dense: Tensor, *, tracked: bool = False, in_memory: bool = False
    ) -> torch.UntypedStorage:
        """A home with the tensor's bytes, as they lie in memory."""
        dense = dense.to(CPU)
        contents = dense.data_ptr()
        return self._open(
            tg_home_info(
                size=dense.nbytes, contents=contents, in_memory=in_memory, untracked=not tracked
            )
        )

    def zeros(self, size: int) -> torch.UntypedStorage:
        return self._open(tg_home_info(size=size, untracked=True))

    def in_file(self, path: bytes, offset: int, size: int) -> torch.UntypedStorage:
        return self._open(tg_home_info(size=size, path=path, offset=offset))

    def usage(self) -> tuple[int, int]:
        """The bytes in memory, and in the spill file."""
        in_memory, spilled = c_uint64(), c_uint64()
        api.tg_homes_usage(self, ctypes.byref(in_memory), ctypes.byref(spilled))
        return in_memory.value, spilled.value


# By process and limit. A forked child cannot use its parent's.
_shared: dict[tuple[int, int], Homes] = {}


def shared_homes(memory_limit: int) -> Homes:
    """A set with no homes of its own, for the limit that models with no `host_budget` share."""
    return _shared.setdefault((os.getpid(), memory_limit), Homes(memory_limit, None))


def home_of(tensor: Tensor) -> Home | None:
    home = tag_of(tensor)
    # share_memory_() gives a storage other memory, and leaves its tag.
    at_home = isinstance(home, Home) and tensor.untyped_storage().data_ptr() == home.address
    return home if isinstance(home, Home) and at_home else None


def zeros_beside(parameter: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Like torch.zeros_like(), but at home if the parameter is."""
    home = home_of(parameter)
    if home is None:
        return torch.zeros_like(parameter, dtype=dtype)
    like = torch.empty_like(parameter, dtype=dtype, device="meta")
    return Geometry.of(like).over(home.homes.zeros(like.nbytes))


def put_away(tensor: Tensor) -> None:
    """Takes a tensor that lives at home out of the process's memory, until it is next touched."""
    home = home_of(tensor)
    if home is None:
        return
    if home.take_writes is not None:
        home.take_writes()
    else:
        api.tg_home_trim(home)
    home.homes.note_put_away(tensor.nbytes)


def send_gradient_home(parameter: Tensor) -> None:
    """A hook for when a gradient has been accumulated."""
    home, gradient = home_of(parameter), parameter.grad
    if home is None or gradient is None or gradient.layout is not torch.strided:
        return
    # One that is part of a graph, or of a bucket, is needed where it is.
    movable = not gradient.requires_grad and gradient._base is None
    geometry = Geometry.of(gradient)._replace(offset=0)
    if movable and home_of(gradient) is None and geometry.extent == gradient.nbytes:
        parameter.grad = gradient = geometry.over(home.homes.copy_of(gradient))
    put_away(gradient)
