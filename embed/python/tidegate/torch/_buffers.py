"""A total's functions for single storages. embed/torch/total/exports.h says what each does."""

import enum
from collections.abc import Sequence
from ctypes import byref, c_int32, c_size_t, c_uint64

import torch
from torch import UntypedStorage

from tidegate._c import Pointer
from tidegate.torch._native import address_of, addresses_of, call, empty_storage, function

#: Smaller storages never leave the device.
SMALLEST_MOVABLE = 4096

# Until a total has been opened, nothing is a buffer and the extension need not be loaded.
_in_use = False


class Kind(enum.IntEnum):
    WEIGHTS = 0
    ACTIVATIONS = 1
    GRADIENTS = 2
    OPTIMIZER = 3
    OTHER = 4


class Phase(enum.IntEnum):
    OUTSIDE = 0
    MODEL_CALL = 1
    OPTIMIZER_STEP = 2


class Term(enum.IntEnum):
    """How long an address is lent for."""

    LAUNCH = 0
    STEP = 1
    AT_HOME = 2
    FOREVER = 3


def note_in_use() -> None:
    global _in_use
    _in_use = True


def is_in_use() -> bool:
    """Whether the process has ever had a total."""
    return _in_use


def may_move(storage: UntypedStorage) -> bool:
    return _in_use and storage.device.type != "meta" and storage.nbytes() >= SMALLEST_MOVABLE


def _whereabouts(storage: UntypedStorage) -> int:
    return function("total_whereabouts", c_int32)(address_of(storage)) if may_move(storage) else 0


def is_buffer(storage: UntypedStorage) -> bool:
    """Whether a total may move it."""
    return _whereabouts(storage) != 0


def is_away(storage: UntypedStorage) -> bool:
    """Whether its own address is not that of its present contents on the device."""
    return _whereabouts(storage) == 2


def version_of(storage: UntypedStorage) -> tuple[int, int] | None:
    """It stays the same only if the contents do. None if no total can tell."""
    version = (c_uint64 * 2)()
    if may_move(storage):
        call("total_version", address_of(storage), version)
    return (version[0], version[1]) if version[0] else None


def enter_phase(phase: int) -> int:
    """Returns the calling thread's phase before."""
    return int(function("total_enter_phase", c_int32)(phase))


def is_outside_a_step() -> bool:
    """Whether the calling thread is in no call, backward pass or optimizer's step."""
    phase = enter_phase(Phase.OUTSIDE)
    enter_phase(phase)
    return phase == Phase.OUTSIDE and torch._C._current_graph_task_id() == -1


def classify(storage: UntypedStorage, kind: Kind) -> bool:
    """Returns False if the storage is outside its device's total, and large enough to matter."""
    return bool(function("total_classify", c_int32)(address_of(storage), kind))


def lend(storage: UntypedStorage, term: Term) -> int | None:
    """Its address, or None if no total can move it."""
    if not may_move(storage):
        return None
    address = Pointer()
    call("total_lend", address_of(storage), term, byref(address))
    return address.value


def pin(written: Sequence[UntypedStorage], read: Sequence[UntypedStorage]) -> UntypedStorage | None:
    """Keeps the storages on the device until the result dies."""
    if not _in_use:
        return None
    handle = empty_storage()
    storages = addresses_of([*written, *read])
    call("total_pin", address_of(handle), *storages, c_size_t(len(written)), False)
    return handle


def pinned_alias(storage: UntypedStorage) -> UntypedStorage:
    """A second storage over the same memory, which stays on the device while that one lives."""
    alias = empty_storage(storage.device)
    call("total_pin", address_of(alias), *addresses_of([storage]), c_size_t(1), True)
    return alias
