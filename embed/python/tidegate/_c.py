"""The way into libtidegate.so. Each module declares the functions and structs that it uses."""

import ctypes
import operator
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tidegate._errors import BudgetError, Error

PATH = os.environ.get("TIDEGATE_LIBRARY") or str(Path(__file__).parent / "lib/libtidegate.so.0")
library = ctypes.CDLL(PATH)
library.tg_last_error.restype = library.tg_version.restype = ctypes.c_char_p

INVALID_ARGUMENT, NOT_FOUND, OUT_OF_MEMORY, UNAVAILABLE = 3, 5, 8, 14
_EXCEPTIONS: dict[int, type[Exception]] = {
    INVALID_ARGUMENT: ValueError,
    NOT_FOUND: FileNotFoundError,
    OUT_OF_MEMORY: BudgetError,
    UNAVAILABLE: OSError,
}

#: For handles, addresses, and pointers to results and structs.
Pointer = ctypes.c_void_p


def _check(status: int) -> None:
    if status != 0:
        message = library.tg_last_error().decode(errors="backslashreplace")
        raise _EXCEPTIONS.get(status, Error)(message)


def function(name: str, *arguments: type[Any]) -> Callable[..., None]:
    """A function that returns a status, which becomes an exception."""
    found = library[name]
    found.argtypes = arguments
    found.restype = _check
    return found


class Struct(ctypes.Structure):
    """The start of a sized struct. A subclass lists the fields after `struct_size`."""

    _fields_ = [("struct_size", ctypes.c_size_t)]

    def __init__(self, **fields: object) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class Handle:
    """Stands for an open handle in calls, and closes it when it is collected."""

    def __init__(self, kind: str, *arguments: object, needs: object = None, how: str = "open"):
        """Calls tg_KIND_HOW(). `needs` is kept alive until the handle is closed."""
        self._as_parameter_ = handle = Pointer()
        self._close = close = getattr(library, f"tg_{kind}_close")
        self._finalizer = weakref.finalize(self, lambda _: close(handle), needs)
        # Tensors may use it for as long as the interpreter runs.
        self._finalizer.atexit = False  # type: ignore[misc]
        try:
            _check(getattr(library, f"tg_{kind}_{how}")(*arguments, ctypes.byref(handle)))
        except BaseException:
            # Ctrl-C arrives when a call that waited has returned.
            self.close()
            raise

    def close(self) -> None:
        """It may be repeated, as it must be if Ctrl-C comes in between."""
        self._close(self._as_parameter_)
        self._finalizer.detach()


def text(value: str | os.PathLike[str] | None) -> bytes | None:
    """A name or a path as C takes it."""
    if value is None:
        return None
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"{value!r} has a null character")
    return encoded


_parse_size = function("tg_parse_size", ctypes.c_char_p, Pointer)


def size(name: str, value: int | float | str) -> int:
    """The bytes in an argument such as "96MiB", "1.5GB", "2g" or a number."""
    if isinstance(value, str):
        parsed = ctypes.c_uint64()
        try:
            _parse_size(text(value), ctypes.byref(parsed))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return parsed.value
    if isinstance(value, bool) or not (isinstance(value, float) or hasattr(value, "__index__")):
        raise TypeError(f'{name} must be bytes or a size such as "512MiB", not {value!r}')
    if not 0 <= value < 1 << 62 or 0 < value < 1:
        raise ValueError(f"{name} is {value}, which is no number of bytes")
    return int(value) if isinstance(value, float) else operator.index(value)
