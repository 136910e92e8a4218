"""The way into libtidegate.so. `api` has its functions, and `_abi` their structs and constants."""

import ctypes
import operator
import os
import weakref
from pathlib import Path

from tidegate import _abi
from tidegate._errors import BudgetError, Error

PATH = os.environ.get("TIDEGATE_LIBRARY") or str(Path(__file__).parent / "lib/libtidegate.so.0")
library = ctypes.CDLL(PATH)

_EXCEPTIONS: dict[int, type[Exception]] = {
    _abi.TG_INVALID_ARGUMENT: ValueError,
    _abi.TG_NOT_FOUND: FileNotFoundError,
    _abi.TG_OUT_OF_MEMORY: BudgetError,
    _abi.TG_UNAVAILABLE: OSError,
}

#: For handles and addresses.
Pointer = ctypes.c_void_p


def exception_for(status: int) -> type[Exception]:
    return _EXCEPTIONS.get(status, Error)


def check(status: int) -> None:
    """Turns a status, and the calling thread's last error, into an exception."""
    if status != _abi.TG_OK:
        message = api.tg_last_error().decode(errors="backslashreplace")
        raise exception_for(status)(message)


api: _abi.Functions = _abi.Functions(library, check)


class Handle:
    """Stands for an open handle in calls, and closes it when it is collected."""

    def __init__(self, kind: str, *arguments: object, needs: object = None, how: str = "open"):
        """Calls tg_KIND_HOW(). `needs` is kept alive until the handle is closed."""
        self._as_parameter_ = handle = Pointer()
        # Not through `api`: it is no error here that a handle is closed already.
        self._close = close = getattr(library, f"tg_{kind}_close")
        self._finalizer = weakref.finalize(self, lambda _: close(handle), needs)
        # Tensors may use it for as long as the interpreter runs.
        self._finalizer.atexit = False  # type: ignore[misc]
        try:
            getattr(api, f"tg_{kind}_{how}")(*arguments, ctypes.byref(handle))
        except BaseException:
            # Ctrl-C arrives when a call that waited has returned.
            self.close()
            raise

    def close(self) -> None:
        """It may be repeated, as it must be if Ctrl-C comes in between."""
        self._close(self._as_parameter_)
        self.disown()

    def disown(self) -> None:
        """Leaves it to someone else to close."""
        self._finalizer.detach()


def text(value: str | os.PathLike[str] | None) -> bytes | None:
    """A name or a path as C takes it."""
    if value is None:
        return None
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise ValueError(f"{value!r} has a null character")
    return encoded


def size(name: str, value: int | float | str) -> int:
    """The bytes in an argument such as "96MiB", "1.5GB", "2g" or a number."""
    if isinstance(value, str):
        parsed = ctypes.c_uint64()
        try:
            api.tg_parse_size(text(value), ctypes.byref(parsed))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        return parsed.value
    if isinstance(value, bool) or not (isinstance(value, float) or hasattr(value, "__index__")):
        raise TypeError(f'{name} must be bytes or a size such as "512MiB", not {value!r}')
    if not 0 <= value < 1 << 62 or 0 < value < 1:
        raise ValueError(f"{name} is {value}, which is no number of bytes")
    return int(value) if isinstance(value, float) else operator.index(value)
