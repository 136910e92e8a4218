"""How tensors lie in their storages, and how to point them at others."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

CPU = torch.device("cpu")
#: The address of a tensor's StorageImpl, and that of the memory which it owns. Unlike the
#: methods of Tensor, they run no code of a subclass and make no object.
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
data_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


class Geometry(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    @property
    def start(self) -> int:
        """The bytes before its first element."""
        return self.offset * self.dtype.itemsize

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last. It must have one."""
        steps = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (steps + 1) * self.dtype.itemsize

    def over(self, storage: UntypedStorage) -> Tensor:
        """To autograd the result is no view."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)


def bytes_of(storage: UntypedStorage) -> Tensor:
    return Geometry(torch.uint8, 0, (storage.nbytes(),), (1,)).over(storage)


def point(tensor: Tensor, geometry: Geometry, memory: UntypedStorage) -> None:
    """Makes a tensor stand for other memory. It stays the same object, and keeps its gradient."""
    # An inference tensor can stand only for another.
    with torch.inference_mode(tensor.is_inference()):
        data = geometry.over(memory)
        if tensor.is_meta:
            if isinstance(tensor, nn.Parameter):
                data = nn.Parameter(data, tensor.requires_grad)
            torch._C._swap_tensor_impl(tensor, data)
            return
        gradient = None if tensor.grad is None else tensor.grad.to(data.device)
        tensor.data = data
        tensor.grad = gradient
