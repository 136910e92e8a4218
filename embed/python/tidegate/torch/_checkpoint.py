"""A checkpoint's tensors, mapped from its files and not yet read."""

import ctypes
import functools
import os
from ctypes import c_uint64
from typing import NamedTuple

import torch
from torch import Tensor

from tidegate import _abi, _c
from tidegate._c import api
from tidegate.torch._mapped_files import MappedFile
from tidegate.torch._memory import CPU

_DTYPES: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    """A tensor in a checkpoint."""

    name: str
    path: str
    tensor: Tensor


def open_checkpoint(path: str | os.PathLike[str]) -> _c.Handle:
    """Reads and checks its headers."""
    return _c.Handle("checkpoint", _c.text(os.path.abspath(path)))


def read_checkpoint(path: str | os.PathLike[str]) -> list[Entry]:
    checkpoint, count = open_checkpoint(path), c_uint64()
    api.tg_checkpoint_count(checkpoint, ctypes.byref(count))
    mapped, entries = functools.cache(MappedFile), []
    for index in range(count.value):
        e = _abi.tg_checkpoint_entry()
        api.tg_checkpoint_tensor(checkpoint, index, ctypes.byref(e))
        name, file, dtype = os.fsdecode(e.name), os.fsdecode(e.path), e.dtype.decode()
        if dtype not in _DTYPES:
            raise TypeError(
                f'"{name}" in {file} is stored as {dtype}, which PyTorch lacks. Load it with '
                "tidegate.torch.from_pretrained()"
            )
        tensor = torch.empty(0, dtype=_DTYPES[dtype], device=CPU)
        shape = tuple(e.shape[: e.dimensions])
        if e.size:
            tensor.set_(mapped(file).storage(e.offset, e.size))
        entries.append(Entry(name, file, tensor.view(shape)))
    return entries
