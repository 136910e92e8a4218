"""Gives a storage new memory, on the device or at home, and moves the model's tensors there."""

import ctypes
from collections.abc import Mapping

import torch
from torch import Tensor, UntypedStorage

from tidegate._abi import tg_home_info
from tidegate.torch._host_memory import FreedMemory
from tidegate.torch._mapped_files import extent_of, extent_of_tensor
from tidegate.torch._memory import CPU, point
from tidegate.torch._pager import Pager, export_home, swap_memory
from tidegate.torch._survey import Storage, Weight

# The attribute of a storage that keeps the memory that it had before. PyTorch keeps a storage's
# attributes for as long as the storage lives.
_FORMER = "_tidegate_former_memory"


def _drop_pages(tensor: Tensor) -> None:
    """Of a tensor that has been copied, if it is mapped from a file."""
    if (extent := extent_of_tensor(tensor) or extent_of(tensor.untyped_storage())) is not None:
        extent.drop_clean_pages()


class Sources:
    """Where each weight's value is: in a tensor apart, or else in the weight."""

    def __init__(self, values: Mapping[Weight, Tensor]) -> None:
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
                geometry.over(contents.untyped_storage()).copy_(value)
                _drop_pages(value)
        return contents

    def on_device(self, storage: Storage, device: torch.device) -> UntypedStorage:
        contents = self._contents(storage)
        copy = contents.to(device, copy=not self.replace(storage))
        _drop_pages(contents)
        return copy.untyped_storage()

    def in_file(self, storage: Storage) -> tg_home_info | None:
        """A file as its home, if that has the bytes as they are needed."""
        weight, value = storage.first.tensor, self._values.get(storage.first)
        if storage.is_small_buffer:
            return None
        if not self.replace(storage):
            # It may be unaligned, as in the first safetensors files. Its library has left it so.
            extent = extent_of(storage.memory, storage.start, storage.size)
            return None if extent is None else extent.as_home()
        if len(storage.weights) > 1 or value is None or not weight.is_contiguous():
            return None
        is_same = (value.dtype, value.nbytes) == (weight.dtype, storage.size)
        extent = extent_of_tensor(value) if is_same else None
        is_aligned = extent is not None and extent.start % value.element_size() == 0
        return extent.as_home() if extent is not None and is_aligned else None

    def at_home(self, storage: Storage, pager: Pager) -> UntypedStorage:
        if (home := self.in_file(storage)) is not None:
            return pager.new_weight(storage.name, home)
        contents = self._contents(storage).to(CPU)
        home = tg_home_info(
            size=storage.size, contents=contents.data_ptr(), in_memory=storage.is_small_buffer
        )
        memory = pager.new_weight(storage.name, home)
        _drop_pages(contents)
        return memory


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
