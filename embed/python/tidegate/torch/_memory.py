"""Tensors over memory that is not PyTorch's, and what they need to know of their own."""

import ctypes
import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")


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
    def extent(self) -> int:
        """The bytes from its first element to the end of its last. It must have one."""
        steps = sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return (steps + 1) * self.dtype.itemsize

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        """To autograd the result is no view."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)


class _CudaMemory:
    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def borrow(
    address: int, size: int, device: torch.device, owner: object
) -> tuple[torch.UntypedStorage, object]:
    """A storage that keeps `owner` alive, and an object that lives exactly as long as it does."""
    memory: Any
    if device.type == "cuda":
        memory = _CudaMemory(address, size)
        tensor = torch.as_tensor(memory, device=device)
    else:
        memory = (ctypes.c_char * size).from_address(address)
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
    memory.owner = owner
    return tensor.untyped_storage(), memory


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return Geometry(torch.uint8, 0, (storage.nbytes(),), (1,)).over(storage)


def redirect(replacements: Mapping[int, Callable[[], torch.UntypedStorage]]) -> None:
    """Points every tensor whose storage is at one of these addresses at another. It is slow."""
    for tensor in gc.get_objects():
        if issubclass(type(tensor), Tensor) and tag_of(tensor) is not None:
            replacement = replacements.get(tensor.untyped_storage().data_ptr())
            if replacement is not None:
                with torch.inference_mode(tensor.is_inference()):
                    data = Geometry.of(tensor).over(replacement())
                    Tensor.data.__set__(tensor, data)  # type: ignore[attr-defined]


def tag(storage: torch.UntypedStorage, value: object) -> None:
    """Says what a storage is. PyTorch keeps the attribute for as long as the storage lives."""
    storage._tidegate = value  # type: ignore[attr-defined]


def tag_of(tensor: Tensor) -> object:
    if tensor.layout is not torch.strided or not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), "_tidegate", None)
