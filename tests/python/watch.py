"""Watches which memory operators touch, without asking Tidegate.

On the CPU an operator that reads a home copy gives the right answer, where on a GPU it would
crash. So equal results prove little, and this tells the two apart by address.
"""

from pathlib import Path

import torch
import zoo
from devices import DEVICE
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# These work across devices: they are transfers, or do not touch the elements.
_NOT_COMPUTE = {aten.copy_, aten.set_, aten.empty_like, aten.zeros_like, aten.new_empty_strided}


def _is_upload(func, operand, result):
    return func is aten._to_copy.default and operand.device != result.device


def _mappings_under(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if f" {folder.resolve()}/" in line)
    return [range(int(start, 16), int(end, 16)) for start, end in spans]


class LiveBytes:
    """The bytes of those added storages that are still alive. An address counts once."""

    def __init__(self):
        self._storages = {}
        self.peak = 0

    def add(self, storage):
        reference = StorageWeakRef(storage)
        if reference not in self._storages:
            self._storages[reference] = (storage.data_ptr(), storage.nbytes())
            self.peak = max(self.peak, self.now())

    def __contains__(self, storage):
        return StorageWeakRef(storage) in self._storages

    def now(self):
        self._storages = {r: span for r, span in self._storages.items() if not r.expired()}
        return sum(size for _, size in set(self._storages.values()))


class Watch(TorchDispatchMode):
    """Sees every operator of forward and backward while it is entered.

    A home copy is a parameter or buffer that maps a file under `folder` or is off the device. A
    device copy is any other parameter or buffer, and any other operand in memory that PyTorch did
    not allocate.
    """

    def __init__(self, model, folder):
        super().__init__()
        self.home_reads = set()
        self.device_copies = LiveBytes()
        #: Conversions of device copies, as autocast makes them.
        self.casts = LiveBytes()
        self._files = _mappings_under(folder)
        self._homes = {}
        for name, tensor in zoo.tensors(model).items():
            storage = tensor.untyped_storage()
            if self._is_at_home(storage):
                self._homes[storage.data_ptr()] = name
            else:
                self.device_copies.add(storage)

    def assert_within(self, budget):
        assert not self.home_reads, "operators computed on home copies"
        assert 0 < self.device_copies.peak <= budget, "live device copies exceed the budget"

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.is_view or func.overloadpacket in _NOT_COMPUTE:
            return result
        for operand in tree_leaves((args, kwargs)):
            if isinstance(operand, torch.Tensor) and not _is_upload(func, operand, result):
                self._note(func, operand.untyped_storage())
        if func is aten._to_copy.default and args[0].untyped_storage() in self.device_copies:
            self.casts.add(result.untyped_storage())
        return result

    def _note(self, func, storage):
        if storage.data_ptr() in self._homes:
            self.home_reads.add((str(func), self._homes[storage.data_ptr()]))
        elif not storage.resizable() and not self._is_at_home(storage):
            self.device_copies.add(storage)

    def _is_at_home(self, storage):
        return storage.device != DEVICE or any(storage.data_ptr() in span for span in self._files)
