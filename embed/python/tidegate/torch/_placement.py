"""Gives storages new memory, and points the model's tensors at it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from tidegate.torch._checkpoint import Entry
from tidegate.torch._homes import Homes
from tidegate.torch._memory import CPU, Geometry, bytes_of
from tidegate.torch._survey import Storage, Weight


class Sources:
    """Where each weight's value is: in a checkpoint, in a tensor apart, or else in the weight."""

    def __init__(self, homes: Homes, values: Mapping[Weight, Entry | Tensor]) -> None:
        self._homes = homes
        self._values = values

    def _tensor(self, value: Entry | Tensor) -> Tensor:
        if isinstance(value, Tensor):
            return value
        stored = bytes_of(self._homes.in_file(value.path, value.offset, value.size))
        if value.offset % value.dtype.itemsize != 0:
            stored = stored.clone()
        return stored.view(value.dtype).view(value.shape)

    def _contents(self, storage: Storage) -> Tensor:
        if not any(weight in self._values for weight in storage.weights):
            return storage.current()
        if storage.first.tensor.is_meta:
            contents = torch.empty(storage.size, dtype=torch.uint8, device=CPU)
        else:
            contents = storage.current().to(CPU, copy=True)
        for weight, geometry in storage.weights.items():
            if weight in self._values:
                geometry.over(contents.untyped_storage()).copy_(self._tensor(self._values[weight]))
        return contents

    def on_device(self, storage: Storage, device: torch.device) -> torch.UntypedStorage | None:
        """None if it is there already."""
        if all(w.tensor.device == device and w not in self._values for w in storage.weights):
            return None
        return self._contents(storage).to(device).untyped_storage()

    def at_home(self, storage: Storage) -> torch.UntypedStorage:
        """Its home is the checkpoint itself if that has the bytes as they are needed."""
        weight, entry = storage.first, self._values.get(storage.first)
        if (
            isinstance(entry, Entry)
            and len(storage.weights) == 1
            and not storage.written_back
            and weight.tensor.is_contiguous()
            and entry.dtype == weight.tensor.dtype
            and entry.offset % entry.dtype.itemsize == 0
        ):
            return self._homes.in_file(entry.path, entry.offset, entry.size)
        contents = self._contents(storage)
        return self._homes.copy_of(contents, tracked=True, in_memory=storage.written_back)


def point(tensor: Tensor, data: Tensor) -> None:
    """Makes a tensor stand for other memory. It stays the same object, and keeps its gradient."""
    if tensor.is_meta:
        if isinstance(tensor, nn.Parameter):
            data = nn.Parameter(data, tensor.requires_grad)
        torch._C._swap_tensor_impl(tensor, data)
        return
    gradient, tensor.grad = tensor.grad, None
    tensor.data = data
    tensor.grad = None if gradient is None else gradient.to(data.device)


def move(storage: Storage, memory: torch.UntypedStorage) -> None:
    for weight, geometry in storage.weights.items():
        # An inference tensor can stand only for another.
        with torch.inference_mode(weight.tensor.is_inference()):
            point(weight.tensor, geometry.over(memory))


def copy_out(tensors: Iterable[Tensor], device: torch.device) -> torch.UntypedStorage:
    """Moves tensors that share a storage to ordinary memory, which they share as before."""
    first, *others = tensors
    memory = bytes_of(first.untyped_storage()).to(device, copy=True).untyped_storage()
    for tensor in (first, *others):
        with torch.inference_mode(tensor.is_inference()):
            point(tensor, Geometry.of(tensor).over(memory))
    return memory
