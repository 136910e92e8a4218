"""Tells quickly whether a model still has the modules, tensors and storages that it had."""

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import is_

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from tidegate.torch._memory import storage_id
from tidegate.torch._survey import SMALL_BUFFER, fault_of


def _values(tables: Sequence[Mapping[str, object]]) -> list[object]:
    return list(chain.from_iterable([table.values() for table in tables if table]))


def _is_small(buffer: object, device: torch.device) -> bool:
    if type(buffer) is not Tensor or buffer.device != device:
        return False
    return buffer.numel() * buffer.element_size() <= SMALL_BUFFER


class Fingerprint:
    """A check runs no Python code for each module, since it comes before every call."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._buffer_tables = [module._buffers for module in modules]
        self._tables: list[Mapping[str, object]] = [
            *(module._parameters for module in modules),
            *self._buffer_tables,
            *(m._modules for m in modules),
        ]
        self._take()

    def _take(self) -> None:
        self._members = _values(self._tables)
        with torch._C.DisableTorchFunction():
            self._tensors = [t for t in self._members if isinstance(t, Tensor) and not fault_of(t)]
            # These keep a storage that has died from lending its address to a new one.
            self._reservations = [StorageWeakRef(t.untyped_storage()) for t in self._tensors]
        self._storages = self._storages_now()

    def _storages_now(self) -> list[int]:
        return list(map(storage_id, self._tensors))

    def matches(self, device: torch.device) -> bool:
        members = _values(self._tables)
        if len(members) != len(self._members) or self._storages_now() != self._storages:
            return False
        if all(map(is_, members, self._members)):
            return True
        new = {id(a) for a, b in zip(members, self._members, strict=True) if a is not b}
        # Some models replace a small buffer in every call.
        if new <= {id(b) for b in _values(self._buffer_tables) if _is_small(b, device)}:
            self._take()
            return True
        return False
