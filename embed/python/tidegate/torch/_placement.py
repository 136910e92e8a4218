"""Gives a storage new memory, on the device or at home, and moves the model's tensors there."""

import ctypes
from collections.abc import Mapping

import torch
from torch import Tensor, UntypedStorage

from tidegate._abi import tg_home_info
from tidegate.torch._checkpoint import Entry
from tidegate.torch._host_memory import FreedMemory
from tidegate.torch._memory import CPU, point
from tidegate.torch._pager import Pager, export_home, swap_memory
from tidegate.torch._survey import Storage, Weight

# The attribute of a storage that keeps the memory that it had before. PyTorch keeps a storage's
# attributes for as long as the storage lives.
_FORMER = "_tidegate_former_memory"


def _read(entry: Entry) -> Tensor:
    tensor = torch.empty(entry.shape, dtype=entry.dtype, device=CPU)
    with open(entry.path, "rb") as file:
        file.seek(entry.offset)
        if file.readinto((ctypes.c_char * entry.size).from_address(tensor.data_ptr())) < entry.size:
            raise OSError(f'{file.name!r} ends before "{entry.name}" does')
    return tensor


class Sources:
    """Where each weight's value is: in a checkpoint, in a tensor apart, or else in the weight."""

    def __init__(self, values: Mapping[Weight, Entry | Tensor]) -> None:
        self._values = values
        self._freed = FreedMemory()

    def replace(self, storage: Storage) -> bool:
        """Whether any of its weights is to get another value than it has."""
        return any(weight in self._values for weight in storage.weights)

    def _contents(self, storage: Storage) -> Tensor:
        self._freed.add(storage.size)
        if not self.replace(storage):
            return storage.current()
        if storage.first.tensor.is_meta:
            contents = torch.empty(storage.size, dtype=torch.uint8, device=CPU)
        else:
            contents = storage.current().to(CPU, copy=True)
        for weight, geometry in storage.weights.items():
            if (value := self._values.get(weight)) is not None:
                value = value if isinstance(value, Tensor) else _read(value)
                geometry.over(contents.untyped_storage()).copy_(value)
        return contents

    def on_device(self, storage: Storage, device: torch.device) -> UntypedStorage:
        return self._contents(storage).to(device, copy=not self.replace(storage)).untyped_storage()

    def in_checkpoint(self, storage: Storage) -> tg_home_info | None:
        """The checkpoint itself as its home, if that has the bytes as they are needed."""
        weight, entry = storage.first, self._values.get(storage.first)
        if (
            isinstance(entry, Entry)
            and len(storage.weights) == 1
            and not storage.is_small_buffer
            and weight.tensor.is_contiguous()
            and (entry.dtype, entry.size) == (weight.tensor.dtype, storage.size)
            and entry.offset % entry.dtype.itemsize == 0
        ):
            return tg_home_info(size=storage.size, path=entry.path, offset=entry.offset)
        return None

    def at_home(self, storage: Storage, pager: Pager) -> UntypedStorage:
        if (home := self.in_checkpoint(storage)) is not None:
            return pager.new_weight(storage.name, home)
        contents = self._contents(storage).to(CPU)
        home = tg_home_info(
            size=storage.size, contents=contents.data_ptr(), in_memory=storage.is_small_buffer
        )
        return pager.new_weight(storage.name, home)


def move(storage: Storage, memory: UntypedStorage) -> None:
    """On one device the storage stays the same object, so that every alias of it follows."""
    if storage.is_whole and storage.memory.device == memory.device:
        if storage.is_held_elsewhere():
            # An array that was exported has its present address.
            vars(storage.memory).setdefault(_FORMER, []).append(memory)
        swap_memory(storage.memory, memory)
    else:
        repoint(storage, memory)


def repoint(storage: Storage, memory: UntypedStorage) -> None:
    for weight, geometry in storage.weights.items():
        point(weight.tensor, geometry, memory)
    storage.memory, storage.start, storage.known_holders = memory, 0, len(storage.weights)


def keeps_former_memory(storage: Storage) -> bool:
    """Also lets go of that once nothing outside the model can have its address."""
    if _FORMER in vars(storage.memory) and not storage.is_held_elsewhere():
        delattr(storage.memory, _FORMER)
    return _FORMER in vars(storage.memory)


def home_on_the_cpu(paged: UntypedStorage) -> UntypedStorage:
    """A CPU storage over the home of one that is paged on a GPU."""
    home = (ctypes.c_char * paged.nbytes()).from_address(export_home(paged))
    vars(home)["owner"] = paged
    return torch.frombuffer(home, dtype=torch.uint8).untyped_storage()
