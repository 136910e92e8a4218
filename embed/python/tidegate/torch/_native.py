"""How Python calls the extension's third library, which has the pager and the total."""

import functools
from collections.abc import Sequence
from ctypes import c_char_p, c_int32, c_size_t
from typing import Any

import torch
from torch import UntypedStorage

from tidegate import _c
from tidegate._c import Pointer
from tidegate.torch import _extension
from tidegate.torch._memory import CPU


@functools.cache
def function(name: str, result: Any = c_char_p) -> Any:
    found = _extension.load("pager")[f"tg_pytorch_{name}"]
    found.restype = result
    return found


def call(name: str, *arguments: object) -> None:
    """For a function that returns null or a message."""
    if (message := function(name)(*arguments)) is None:
        return
    text = message.decode(errors="backslashreplace").removeprefix("Tidegate: ")
    if _extension.is_out_of_memory(text):
        raise torch.OutOfMemoryError(text)
    raise _c.exception_for(function("failed_status", c_int32)())(text)


def address_of(storage: UntypedStorage | None) -> Pointer:
    """That of its StorageImpl."""
    return Pointer(None if storage is None else storage._cdata)


def addresses_of(storages: Sequence[UntypedStorage]) -> tuple[object, c_size_t]:
    return (Pointer * len(storages))(*(s._cdata for s in storages)), c_size_t(len(storages))


def empty_storage(device: torch.device = CPU) -> UntypedStorage:
    """Calling UntypedStorage would be slower, and the default device must not apply."""
    return torch.empty(0, device=device).untyped_storage()
