"""Keeps storages' addresses valid for a kernel that takes raw pointers."""

from collections.abc import Sequence

from torch import UntypedStorage

from tidegate.torch import _buffers, _pager


class Exposures(list[UntypedStorage]):
    """They last until it is cleared or dies."""

    def add(self, written: Sequence[UntypedStorage], read: Sequence[UntypedStorage] = ()) -> None:
        for hold in _pager.expose, _buffers.pin:
            if (handle := hold(written, read)) is not None:
                self.append(handle)

    def __enter__(self) -> "Exposures":
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()
