"""The native pager's functions. embed/torch/pager/exports.h says what each does."""

import ctypes
import enum
import os
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_size_t, c_uint32, c_uint64

import torch
from torch import Tensor, UntypedStorage

from tidegate import _abi, _c
from tidegate._c import Pointer, api
from tidegate._offloader import Offloader
from tidegate._runtime import runtime_of
from tidegate.torch import _extension
from tidegate.torch._host_memory import HostOptions, shared_homes
from tidegate.torch._memory import CPU, Geometry, storage_id
from tidegate.torch._native import address_of, addresses_of, call, empty_storage, function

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
        self._handle = empty_storage()
        self._as_parameter_ = address_of(self._handle)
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
        call("pager_open", self, byref(options))

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child of the process that opened it."""
        return os.getpid() != self._process

    def set_budget(self, budget: int) -> None:
        call("pager_set_budget", self, c_uint64(budget))

    def new_weight(self, name: str, home: _abi.tg_home_info) -> UntypedStorage:
        storage = empty_storage(self.device)
        call("new_weight", self, address_of(storage), _c.text(name), byref(home))
        return storage

    def add_unit(self, name: str, weights: Sequence[UntypedStorage], on_demand: bool) -> None:
        call("pager_add_unit", self, _c.text(name), *addresses_of(weights), on_demand)

    def send_home(self, storage: UntypedStorage) -> None:
        """Makes an ordinary storage a scratch one. Nobody may have its address."""
        copy = empty_storage(self.device)
        call("new_scratch", self, address_of(copy), address_of(storage), c_uint64())
        swap_memory(storage, copy)

    def prefetch(self, weights: Sequence[UntypedStorage]) -> None:
        call("pager_prefetch", self, *addresses_of(weights))

    def begin_call(self, ends_pass: bool) -> None:
        call("begin_call", self, ends_pass)

    def end_call(self, nested: bool) -> int:
        """The budget that the pager turned out to need, or 0 if it had enough."""
        shortfall = c_uint64()
        call("end_call", self, nested, byref(shortfall))
        return shortfall.value

    def weights_lost(self) -> int:
        return int(function("pager_weights_lost", c_uint64)(self))

    def park(self) -> None:
        call("pager_park", self)

    def retire(self) -> None:
        call("pager_retire", self)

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
        call("pager_parts_of", self, byref(parts))
        return parts


def kind_of(storage: UntypedStorage, pager: Pager | None = None) -> Kind:
    if not _in_use:
        return Kind.ORDINARY
    return Kind(function("kind_of", c_int32)(pager, address_of(storage)))


def is_paged(value: Tensor | UntypedStorage) -> bool:
    if not _in_use or (isinstance(value, Tensor) and not torch._C._has_storage(value)):
        return False
    address = storage_id(value) if isinstance(value, Tensor) else value._cdata
    return bool(function("kind_of", c_int32)(None, Pointer(address)))


def number_of(weight: UntypedStorage) -> int:
    """Its place in the offloader's plan."""
    number = c_uint32()
    call("number_of", address_of(weight), byref(number))
    return number.value


def divide_weight(weight: UntypedStorage, slice_size: int, routed: bool, is_table: bool) -> None:
    call("divide_weight", address_of(weight), c_uint64(slice_size), routed, is_table)


def note_address_taken(storage: UntypedStorage) -> None:
    if _in_use:
        function("note_address_taken", None)(address_of(storage))


def note_optimizer_step(begins: bool) -> None:
    function("note_optimizer_step", None)(begins)


def is_unchanged_copy(tensor: Tensor) -> bool:
    """Whether the present call has computed it from weights, and has not written to it since."""
    return bool(function("is_unchanged_copy", c_int32)(address_of(tensor.untyped_storage())))


def swap_memory(first: UntypedStorage, second: UntypedStorage) -> None:
    call("swap_memory", address_of(first), address_of(second))


def bring_back(storage: UntypedStorage) -> None:
    """Makes a paged storage an ordinary one. On the CPU, nobody may have its address."""
    call("bring_back", address_of(storage))


def _scratch(beside: Tensor, source: UntypedStorage | None, size: int = 0) -> UntypedStorage:
    storage = empty_storage(beside.device)
    neighbour = address_of(beside.untyped_storage())
    call("new_scratch", neighbour, address_of(storage), address_of(source), c_uint64(size))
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


def expose(
    written: Sequence[UntypedStorage], read: Sequence[UntypedStorage]
) -> UntypedStorage | None:
    """Keeps paged storages' own data pointers valid, until the result dies."""
    if not _in_use:
        return None
    handle = empty_storage()
    call("expose", address_of(handle), *addresses_of([*written, *read]), c_size_t(len(written)))
    return handle


def export_home(paged: UntypedStorage) -> int:
    """The host address of its current contents."""
    address = Pointer()
    call("export_home", address_of(paged), byref(address))
    return address.value or 0
