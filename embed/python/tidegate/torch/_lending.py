"""Serves code that bypasses the dispatcher under a total, where any tensor may move.

An exported array keeps its tensor on the device for as long as it lives. A plain address is lent
for a while, as embed/torch/total/holds.h says.
"""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor, UntypedStorage
from torch.autograd.function import BackwardCFunction

from tidegate.torch._buffers import (
    Term,
    is_away,
    is_buffer,
    is_outside_a_step,
    lend,
    may_move,
    pinned_alias,
)
from tidegate.torch._exposures import Exposures
from tidegate.torch._frames import never_compiled
from tidegate.torch._launch import is_operand
from tidegate.torch._memory import Geometry
from tidegate.torch._raw_pointers import storage_of, wrap_const_data_ptr
from tidegate.torch._steps import leave_failed_step
from tidegate.torch._total import total_of

_Method = Callable[..., Any]
_numbers: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
_counter = itertools.count()


def _stand_in(storage: UntypedStorage) -> int:
    """A number that no other storage has, and no device either. Offsets of 128 GiB fit after it."""
    return (1 << 62) + (_numbers.setdefault(storage, next(_counter)) % (1 << 25) << 37)


def _movable_storage(value: object) -> UntypedStorage | None:
    storage = value if isinstance(value, UntypedStorage) else storage_of(value)
    return storage if storage is not None and may_move(storage) else None


def _term() -> Term:
    """Another thread may be saving while the main one trains."""
    leave_failed_step()
    return Term.STEP if threading.current_thread() is threading.main_thread() else Term.AT_HOME


def _lending(method: _Method) -> _Method:
    @never_compiled
    @functools.wraps(method)
    def lent(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (storage := _movable_storage(tensor)) is not None and not is_operand(tensor):
            try:
                lend(storage, _term())
            except torch.OutOfMemoryError:
                # Outside a step, so many addresses at once can only be for comparing.
                if not is_outside_a_step():
                    raise
                return _stand_in(storage) + int(tensor.storage_offset()) * tensor.element_size()
        return method(tensor, *args, **kwargs)

    return lent


def _lending_for_good(method: _Method) -> _Method:
    """For an interface that does not say when its user is done."""

    @never_compiled
    @functools.wraps(method)
    def lent(tensor: Tensor) -> Any:
        if (storage := _movable_storage(tensor)) is not None and storage.is_cuda:
            lend(storage, Term.FOREVER)
        return method(tensor)

    return lent


def _identifying(method: _Method) -> _Method:
    """A storage's address serves to tell storages apart, as for a whole model before saving it."""

    @never_compiled
    @functools.wraps(method)
    def address(storage: UntypedStorage) -> Any:
        if storage.is_cuda and (total := total_of(storage.device)) is not None:
            # An update that ran between two questions could change the answer.
            total.settle()
        if storage.is_cuda and is_away(storage):
            return _stand_in(storage)
        if may_move(storage):
            lend(storage, _term())
        return method(storage)

    return address


def _holding(method: _Method, place: int = 0, writes: bool = False) -> _Method:
    """For a method that uses the address of its argument at `place` until it returns."""

    @never_compiled
    @functools.wraps(method)
    def held(*args: Any, **kwargs: Any) -> Any:
        storage = _movable_storage(args[place]) if place < len(args) else None
        if storage is None:
            return method(*args, **kwargs)
        with Exposures() as exposures:
            exposures.add(*(([storage], ()) if writes else ((), [storage])))
            return method(*args, **kwargs)

    return held


def _exporting(method: _Method) -> _Method:
    @never_compiled
    @functools.wraps(method)
    def exported(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        storage = _movable_storage(tensor)
        if storage is None or not is_buffer(storage):
            return method(tensor, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            alias = Geometry.of(tensor).over(pinned_alias(storage))
            # The method refuses some tensors by these, and must still.
            torch._C._set_conj(alias, tensor.is_conj())
            torch._C._set_neg(alias, tensor.is_neg())
            alias.requires_grad_(tensor.requires_grad)
        return method(alias, *args, **kwargs)

    return exported


@never_compiled
def _saved_tensors(context: BackwardCFunction) -> tuple[Tensor, ...]:
    """A custom backward pass may give them to a C++ kernel, which cannot read a GPU's home."""
    tensors: tuple[Tensor, ...] = super(BackwardCFunction, context).saved_tensors
    if hasattr(context._forward_cls, "_aot_id"):  # type: ignore[attr-defined]
        # A compiled graph loads them as it goes.
        return tensors
    for storage in map(_movable_storage, tensors):
        if storage is not None and storage.is_cuda and is_away(storage):
            lend(storage, Term.LAUNCH)
    return tensors


@functools.cache
def watch_borrowers() -> None:
    """For the rest of the process."""
    writer = torch._C.PyTorchFileWriter
    interface = vars(Tensor)["__cuda_array_interface__"].fget
    to_dlpack = _exporting(vars(torch)["to_dlpack"])
    for owner, name, value in (
        (Tensor, "data_ptr", _lending(Tensor.data_ptr)),
        (Tensor, "tolist", _holding(Tensor.tolist)),
        (Tensor, "apply_", _holding(Tensor.apply_, writes=True)),
        (Tensor, "numpy", _exporting(Tensor.numpy)),
        (Tensor, "__dlpack__", _exporting(Tensor.__dlpack__)),
        (Tensor, "__cuda_array_interface__", property(_lending_for_good(interface))),
        (torch, "to_dlpack", to_dlpack),
        (torch.utils.dlpack, "to_dlpack", to_dlpack),
        (UntypedStorage, "data_ptr", _identifying(UntypedStorage.data_ptr)),
        (UntypedStorage, "resize_", _holding(UntypedStorage.resize_, writes=True)),
        (UntypedStorage, "_write_file", _holding(UntypedStorage._write_file)),
        (UntypedStorage, "_set_from_file", _holding(UntypedStorage._set_from_file, writes=True)),
        (writer, "write_record", _holding(writer.write_record, place=2)),
        (BackwardCFunction, "saved_tensors", property(_saved_tensors)),
    ):
        setattr(owner, name, value)
    wrap_const_data_ptr(_lending)
