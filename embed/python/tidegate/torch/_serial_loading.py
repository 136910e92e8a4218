"""Keeps transformers from loading tensors on threads of its own."""

import contextlib
import os
from collections.abc import Iterator

_VARIABLE = "HF_DEACTIVATE_ASYNC_LOAD"
# For each block that is open on any thread, the variable's value before the first of them.
_open: list[str | None] = []


@contextlib.contextmanager
def serial_loading() -> Iterator[None]:
    """Blocks may overlap in any order. The variable is put back when the last one ends."""
    _open.append(next(iter(_open), os.environ.get(_VARIABLE)))
    os.environ[_VARIABLE] = "1"
    try:
        yield
    finally:
        before = _open.pop()
        if not _open and before is None:
            os.environ.pop(_VARIABLE, None)
        elif not _open and before is not None:
            os.environ[_VARIABLE] = before
