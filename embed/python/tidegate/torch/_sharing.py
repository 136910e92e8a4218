"""Moves a GPU tensor out of the pool before another process maps it."""

import contextlib
import functools
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.pool import Pool, ThreadPool
from multiprocessing.queues import JoinableQueue, Queue
from typing import Any, BinaryIO

import torch

from tidegate import _c
from tidegate.torch import _extension
from tidegate.torch._exposures import Exposures
from tidegate.torch._pager import is_paged

# These pickle their arguments later, on another thread. A move there would race with the caller's
# next write to the tensor.
_SENDERS: dict[type, list[str]] = {
    Queue: ["put"],
    JoinableQueue: ["put"],
    Pool: ["apply_async", "map_async", "starmap_async", "imap", "imap_unordered"],
    ProcessPoolExecutor: ["submit"],
}


def _move(storage: torch.UntypedStorage) -> None:
    with Exposures() as exposures:
        exposures.add([] if is_paged(storage) else [storage])
        _extension.call("cuda", "tg_pytorch_make_shareable", _c.Pointer(storage._cdata))


def _share_cuda(storage: torch.UntypedStorage) -> Any:
    """Stands in for the method by which torch.multiprocessing exports a storage."""
    _move(storage)
    return super(torch.UntypedStorage, storage)._share_cuda_()  # type: ignore[no-untyped-call]


class _StorageFinder(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.found: list[torch.UntypedStorage] = []

    def reducer_override(self, part: object) -> Any:
        if not isinstance(part, torch.Tensor):
            return NotImplemented
        if part.is_cuda and part.layout is torch.strided:
            self.found.append(part.untyped_storage())
        return int, ()


def _storages_in(message: object) -> list[torch.UntypedStorage]:
    """Finds those on GPUs by pickling the message to nowhere."""
    with open(os.devnull, "wb") as nowhere:
        finder = _StorageFinder(nowhere)
        # What cannot be pickled is reported when it is sent.
        with contextlib.suppress(Exception):
            finder.dump(message)
    return finder.found


def _moving_first(send: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(send)
    def move_and_send(self: object, /, *args: Any, **kwargs: Any) -> Any:
        started = torch.cuda.is_initialized()
        if started and not isinstance(self, ThreadPool):
            for storage in _storages_in((args, kwargs)):
                _move(storage)
        return send(self, *args, **kwargs)

    return move_and_send


def install() -> None:
    torch.UntypedStorage._share_cuda_ = _share_cuda  # type: ignore[method-assign, assignment]
    for sender, names in _SENDERS.items():
        for name in names:
            setattr(sender, name, _moving_first(getattr(sender, name)))
