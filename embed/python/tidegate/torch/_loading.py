"""Bounds the memory that a library's loader takes, and leaves every decision to that loader.

The loaders map their checkpoints, so a tensor that they do not change takes no memory. What they
compute does. Once that is more than an allowance, the tensors that have been unused the longest
move to a staging file, and stay the same objects with the same values.
"""

import contextlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from tidegate._runtime import runtime_of
from tidegate.torch._buffers import is_buffer
from tidegate.torch._host_memory import HostOptions, release_freed_memory
from tidegate.torch._mapped_files import MappedFile, drop_read_only_pages, extent_of
from tidegate.torch._pager import Pager, is_paged
from tidegate.torch._raw_pointers import storage_of, watch_addresses
from tidegate.torch._serial_loading import serial_loading
from tidegate.torch._staging_file import StagingFile

#: With less, a conversion's own temporaries would go to the disk and back.
LEAST_ALLOWANCE = 16 << 20
_BYTES_BETWEEN_TRIMS = 16 << 20
# After one of these, code outside PyTorch has the tensor's address.
_EXPORTS = {"data_ptr", "numpy", "__array__", "__dlpack__"}
# These make up most of a loader's calls, and touch no elements.
_ON_METADATA = {
    *("__get__", "__set__", "__len__", "dim", "size", "numel", "element_size", "is_contiguous"),
    *("is_floating_point", "detach", "view", "reshape_as", "requires_grad_", "set_"),
}

# The replacements in loading() are for the whole process.
_one_at_a_time = threading.RLock()


def _storages_in(value: object) -> Iterator[UntypedStorage]:
    if isinstance(value, Tensor):
        storage = None if value.is_meta else storage_of(value)
        if storage is not None and storage.nbytes() >= mmap.PAGESIZE:
            yield storage
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _storages_in(item)


def _revive(weak: StorageWeakRef) -> UntypedStorage | None:
    return UntypedStorage._new_with_weak_ptr(weak.cdata)


def _quantise_in_pieces(quantise: Any, values: Tensor, block: int, *options: Any) -> Any:
    """bitsandbytes' kernel for the CPU makes four copies of its input. Blocks are independent."""
    if not values.is_cpu:
        return quantise(values, block, *options)
    pieces = [quantise(piece, block, *options) for piece in values.reshape(-1).split(block << 12)]
    return tuple(torch.cat(results) for results in zip(*pieces, strict=True))


class _Stager(TorchFunctionMode):
    """It acts between calls from Python, where no kernel is holding an address."""

    def __init__(self, allowance: int, host: HostOptions, reads_gguf: bool) -> None:
        super().__init__()
        self._allowance = max(allowance, LEAST_ALLOWANCE)
        self._host = host
        self._reads_gguf = reads_gguf
        self._thread = threading.get_ident()
        #: The sizes of the storages that take memory and may move, least recently used first.
        self._movable: dict[StorageWeakRef, int] = {}
        self._movable_bytes = 0
        self._exported: set[StorageWeakRef] = set()
        self._staged: set[StorageWeakRef] = set()
        #: The mapped storages that have been used since the last trim. They are kept alive, so
        #: that their pages can still be found.
        self._touched: dict[int, UntypedStorage] = {}
        self._untrimmed = 0
        self._file: StagingFile | None = None
        self._pagers: dict[torch.device, Pager] = {}
        self._progress: Any = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "quantize_4bit.default" and func.namespace == "bitsandbytes" and not kwargs:
            result = _quantise_in_pieces(func, *args)
        else:
            result = func(*args, **(kwargs or {}))
        if name in _ON_METADATA:
            return result
        with torch._C.DisableTorchFunction():
            operands = list(_storages_in((args, tuple(kwargs.values())) if kwargs else args))
            if name in _EXPORTS:
                self._exported.update(map(StorageWeakRef, operands))
            elif used := [*operands, *_storages_in(result)]:
                self.note_use(used)
        return result

    def note_use(self, storages: list[UntypedStorage], are_ours: bool = False) -> None:
        """`are_ours` says that they may move, even if PyTorch did not allocate them."""
        if threading.get_ident() != self._thread:
            return
        with torch._C.DisableTorchFunction():
            for storage in storages:
                if extent_of(storage) is not None:
                    is_new = storage._cdata not in self._touched
                    self._touched[storage._cdata] = storage
                    self._untrimmed += storage.nbytes() if is_new else 0
                elif are_ours or storage.resizable() or StorageWeakRef(storage) in self._movable:
                    self._make_latest(storage)
            if self._untrimmed >= _BYTES_BETWEEN_TRIMS:
                self._trim()
            if self._movable_bytes > self._allowance:
                self._make_room({storage._cdata for storage in storages})

    def finish(self) -> None:
        self._trim()
        if self._progress is not None:
            self._progress.close()

    def _make_latest(self, storage: UntypedStorage) -> None:
        key = StorageWeakRef(storage)
        before = self._movable.pop(key, 0)
        self._movable[key] = storage.nbytes()
        self._movable_bytes += storage.nbytes() - before
        self._untrimmed += storage.nbytes() - before

    def _trim(self) -> None:
        """Gives back the pages of files that were read, and the memory of what has died."""
        while self._touched:
            _, storage = self._touched.popitem()
            if (extent := extent_of(storage)) is not None:
                extent.drop_clean_pages()
                if StorageWeakRef(storage) in self._staged and extent.is_written():
                    self._make_latest(storage)
        if self._reads_gguf:
            # GGUF's readers map the file with NumPy.
            drop_read_only_pages()
        if self._file is not None:
            self._file.release_dead()
        if self._movable:
            release_freed_memory()
        self._untrimmed = 0

    def _make_room(self, in_use: set[int]) -> None:
        for key in [key for key in self._movable if key.expired()]:
            self._movable_bytes -= self._movable.pop(key)
        for key in [key for key in self._movable if key.cdata not in in_use]:
            if self._movable_bytes <= self._allowance:
                break
            self._movable_bytes -= self._movable.pop(key)
            storage = None if key in self._exported else _revive(key)
            # A pager or a total moves its own.
            if storage is not None and not is_paged(storage) and not is_buffer(storage):
                self._move_out(storage)
                self._staged.add(key)

    def _move_out(self, storage: UntypedStorage) -> None:
        device = storage.device
        if device.type == "cpu":
            self._file = self._file or StagingFile(self._host.spill_dir)
            self._file.take(storage)
        elif device.type == "cuda":
            # Some quantisers work on the GPU.
            if device not in self._pagers:
                granule = runtime_of(str(device)).granule()
                self._pagers[device] = Pager(device, granule, granule, self._host, None)
                watch_addresses()
            self._pagers[device].send_home(storage)
        self._untrimmed += storage.nbytes()
        if self._progress is None:
            from tqdm.auto import tqdm  # Both libraries depend on it.

            # It appears only on a terminal, and only if the work takes a while.
            self._progress = tqdm(
                desc="Converting weights", unit="B", unit_scale=True, delay=2, disable=None
            )
        self._progress.update(storage.nbytes())


@contextlib.contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    had_its_own, original = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original) if had_its_own else delattr(owner, name)


def _mapping_from_file(from_file: Callable[..., Any]) -> Callable[..., Any]:
    """safetensors and torch.load() map their files with this function."""

    def mapping(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        if shared or nbytes == 0:
            return from_file(filename, shared, nbytes)
        return MappedFile(os.fspath(filename), 0, nbytes).storage(0, nbytes)

    return mapping


@contextlib.contextmanager
def loading(allowance: int, host: HostOptions, reads_gguf: bool = False) -> Iterator[None]:
    """For a call of a loader on this thread. Its tensors take about `allowance` bytes."""
    stager = _Stager(allowance, host, reads_gguf)
    read_storage, from_numpy = UntypedStorage._set_from_file, torch.from_numpy

    def read_noting(storage: UntypedStorage, *args: Any) -> Any:
        """Pickles from before PyTorch 1.6 cannot be mapped, and are read with this method."""
        result = read_storage(storage, *args)  # type: ignore[no-untyped-call]
        stager.note_use([storage])
        return result

    def from_numpy_noting(array: Any) -> Tensor:
        """GGUF's readers copy each tensor into a new array, and keep only the tensor."""
        tensor = from_numpy(array)
        stager.note_use(list(_storages_in(tensor)), are_ours=bool(array.flags.owndata))
        return tensor

    with _one_at_a_time, contextlib.ExitStack() as stack:
        from_file = staticmethod(_mapping_from_file(UntypedStorage.from_file))
        stack.enter_context(_replaced(UntypedStorage, "from_file", from_file))
        stack.enter_context(_replaced(UntypedStorage, "_set_from_file", read_noting))
        if reads_gguf:
            stack.enter_context(_replaced(torch, "from_numpy", from_numpy_noting))
        # Otherwise transformers' threads convert every tensor at once.
        stack.enter_context(serial_loading())
        stack.callback(stager.finish)
        with stager:
            yield
