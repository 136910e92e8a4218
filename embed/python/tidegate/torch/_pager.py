"""The native pager's functions. embed/torch/pager/exports.h says what each does."""

import ctypes
import enum
import functools
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from tidegate import _abi, _c
from tidegate._c import Pointer, api
from tidegate._offloader import Offloader
from tidegate._runtime import runtime_of
from tidegate.torch import _extension
from tidegate.torch._host_memory import shared_homes
from tidegate.torch._memory import CPU, Geometry, storage_id

_STAGING = 24 << 20
_LEAST_PINNED = 1 << 20


class Kind(enum.IntEnum):
    """What a storage is to a pager."""

    ORDINARY = 0
    WEIGHT = 1
    #: At home beside the weights, but outside their budget.
    SCRATCH = 2
    #: Of another offloaded model.
    FOREIGN_WEIGHT = 3


class HostOptions(NamedTuple):
    """Where homes are: in memory up to a limit, and then in a spill file."""

    limit: int
    spill_dir: str | None
    #: Whether other models count against the same limit.
    shared: bool


class _Options(ctypes.Structure):
    _fields_ = (
        ("runtime", Pointer),
        ("owns_runtime", c_int32),
        ("device", c_int32),
        ("current_stream", Pointer),
        ("budget", c_uint64),
        ("granule", c_uint64),
        ("pinned_limit", c_uint64),
        ("outer_homes", Pointer),
        ("host_limit", c_uint64),
        ("spill_dir", c_char_p),
    )


class _Parts(ctypes.Structure):
    _fields_ = (("homes", Pointer), ("weights", Pointer), ("scratch", Pointer))


# Until a pager has been opened, nothing is paged and the extension need not be loaded.
_in_use = False


@functools.cache
def _function(name: str, result: Any = c_char_p) -> Any:
    function = _extension.load("pager")[f"tg_pytorch_{name}"]
    function.restype = result
    return function


def _call(name: str, *arguments: object) -> None:
    if (message := _function(name)(*arguments)) is not None:
        text = message.decode(errors="backslashreplace").removeprefix("Tidegate: ")
        raise _c.exception_for(_function("failed_status", c_int32)())(text)


def _address(storage: UntypedStorage | None) -> Pointer:
    return Pointer(None if storage is None else storage._cdata)


def _addresses(storages: Sequence[UntypedStorage]) -> tuple[object, c_size_t]:
    return (Pointer * len(storages))(*(s._cdata for s in storages)), c_size_t(len(storages))


def _empty(device: torch.device = CPU) -> UntypedStorage:
    """Calling UntypedStorage would be slower, and the default device must not apply."""
    return torch.empty(0, device=device).untyped_storage()


class Pager:
    """Pages one model's storages. It lives on, natively, for as long as any of them does."""

    def __init__(
        self,
        device: torch.device,
        budget: int,
        granule: int,
        host: HostOptions,
        tracer: _c.Handle | None,
    ) -> None:
        global _in_use
        self.device = device
        self._process = os.getpid()
        self._handle = _empty()
        self._as_parameter_ = _address(self._handle)
        # The cache takes what the homes leave of the limit. Staging is needed even with none left.
        pinned = max(host.limit, _LEAST_PINNED) if host.limit else 0
        options = _Options(
            device=-1,
            budget=budget,
            granule=granule,
            pinned_limit=pinned,
            outer_homes=shared_homes(host.limit)._as_parameter_ if host.shared else None,
            host_limit=host.limit,
            spill_dir=_c.text(host.spill_dir),
        )
        if device != CPU:
            options.device, options.pinned_limit = device.index, max(pinned, _STAGING)
            current_stream = ctypes.CDLL("libtorch_cuda.so").aoti_torch_get_current_cuda_stream
            options.current_stream = ctypes.cast(current_stream, Pointer)
        _extension.load("pager")
        _in_use = True
        runtime = runtime_of("host" if device == CPU else str(device), tracer)
        options.runtime, options.owns_runtime = runtime._as_parameter_, tracer is not None
        if options.owns_runtime:
            runtime.disown()
        _call("pager_open", self, byref(options))

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child of the process that opened it."""
        return os.getpid() != self._process

    def set_budget(self, budget: int) -> None:
        _call("pager_set_budget", self, c_uint64(budget))

    def new_weight(self, name: str, home: _abi.tg_home_info) -> UntypedStorage:
        storage = _empty(self.device)
        _call("new_weight", self, _address(storage), _c.text(name), byref(home))
        return storage

    def add_unit(self, name: str, weights: Sequence[UntypedStorage]) -> None:
        _call("pager_add_unit", self, _c.text(name), *_addresses(weights))

    def send_home(self, storage: UntypedStorage) -> None:
        """Makes an ordinary storage a scratch one. Nobody may have its address."""
        copy = _empty(self.device)
        _call("new_scratch", self, _address(copy), _address(storage), c_uint64())
        swap_memory(storage, copy)

    def begin_call(self, ends_pass: bool) -> None:
        _call("begin_call", self, ends_pass)

    def end_call(self, nested: bool) -> int:
        """The budget that the pager turned out to need, or 0 if it had enough."""
        shortfall = c_uint64()
        _call("end_call", self, nested, byref(shortfall))
        return shortfall.value

    def weights_lost(self) -> int:
        return int(_function("pager_weights_lost", c_uint64)(self))

    def park(self) -> None:
        _call("pager_park", self)

    def retire(self) -> None:
        _call("pager_retire", self)

    @property
    def offloader(self) -> Offloader:
        """The weights' own."""
        return Offloader(self._parts().weights, owner=self)

    def host_usage(self) -> tuple[int, int]:
        """The bytes in memory, and in the spill file."""
        parts, in_memory, spilled = self._parts(), c_uint64(), c_uint64()
        api.tg_homes_usage(parts.homes, byref(in_memory), byref(spilled))
        own = [Offloader(o, owner=self).stats() for o in (parts.weights, parts.scratch) if o]
        return (
            in_memory.value + sum(stats.pinned for stats in own),
            spilled.value + sum(stats.spilled for stats in own),
        )

    def _parts(self) -> _Parts:
        parts = _Parts()
        _call("pager_parts_of", self, byref(parts))
        return parts


def kind_of(storage: UntypedStorage, pager: Pager | None = None) -> Kind:
    if not _in_use:
        return Kind.ORDINARY
    return Kind(_function("kind_of", c_int32)(pager, _address(storage)))


def is_paged(value: Tensor | UntypedStorage) -> bool:
    if not _in_use or (isinstance(value, Tensor) and not torch._C._has_storage(value)):
        return False
    address = storage_id(value) if isinstance(value, Tensor) else value._cdata
    return bool(_function("kind_of", c_int32)(None, Pointer(address)))


def number_of(weight: UntypedStorage) -> int:
    """Its place in the offloader's plan."""
    number = c_uint32()
    _call("number_of", _address(weight), byref(number))
    return number.value


def note_address_taken(storage: UntypedStorage) -> None:
    if _in_use:
        _function("note_address_taken", None)(_address(storage))


def note_optimizer_step(begins: bool) -> None:
    _function("note_optimizer_step", None)(begins)


def is_unchanged_copy(tensor: Tensor) -> bool:
    """Whether the present call has computed it from weights, and has not written to it since."""
    return bool(_function("is_unchanged_copy", c_int32)(_address(tensor.untyped_storage())))


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    _call("swap_memory", _address(first), _address(second))


def bring_back(storage: UntypedStorage) -> None:
    """Makes a paged storage an ordinary one. On the CPU, nobody may have its address."""
    _call("bring_back", _address(storage))


def _scratch(beside: Tensor, source: UntypedStorage | None, size: int = 0) -> UntypedStorage:
    storage = _empty(beside.device)
    neighbour = _address(beside.untyped_storage())
    _call("new_scratch", neighbour, _address(storage), _address(source), c_uint64(size))
    return storage


def copy_beside(paged: Tensor, tensor: Tensor) -> Tensor:
    """A copy of the tensor's whole storage, at home with the first one."""
    return Geometry.of(tensor).over(_scratch(paged, tensor.untyped_storage()))


def zeros_beside(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Like torch.zeros_like(), but at home if the parameter is."""
    like = torch.empty_like(parameter, dtype=dtype, device="meta")
    if not is_paged(parameter) or like.numel() == 0:
        return torch.zeros_like(like, device=parameter.device)
    return Geometry.of(like).over(_scratch(parameter, None, like.nbytes))


class Exposures(list[UntypedStorage]):
    """Keeps paged storages' own data pointers valid, until it is cleared or dies."""

    def add(self, written: Sequence[UntypedStorage], read: Sequence[UntypedStorage] = ()) -> None:
        if _in_use:
            self.append(_empty())
            storages = _addresses([*written, *read])
            _call("expose", _address(self[-1]), *storages, c_size_t(len(written)))

    def __enter__(self) -> "Exposures":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()


def export_home(paged: UntypedStorage) -> int:
    """The host address of its current contents."""
    address = Pointer()
    _call("export_home", _address(paged), byref(address))
    return address.value or 0
