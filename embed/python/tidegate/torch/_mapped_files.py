"""Knows which tensors are still a file's own bytes, so that the file can be their home.

Files are mapped copy-on-write, as PyTorch maps them. A page that anyone has written is then the
process's own, which the kernel's page map shows, however it was written.
"""

import ctypes
import mmap
import os
import re
import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from tidegate._abi import tg_home_info
from tidegate._c import Pointer
from tidegate.torch._overwriting import protect

# Without it, a file that is larger than the machine's memory cannot be mapped copy-on-write.
_MAP_NORESERVE = 0x4000
# A page fault maps the pages around it too, at most a huge page of them.
_FAULT_AROUND = 2 << 20
# By the top byte of a page's entry in /proc/self/pagemap, "w" if the page was written: it is
# present (0x80) or swapped (0x40), and is not the file's (0x20).
_PAGE_STATES = bytes(ord("w" if top & 0xC0 and not top & 0x20 else ".") for top in range(256))


def _version(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino, status.st_mtime_ns


_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = Pointer, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
_libc.munmap.argtypes = Pointer, ctypes.c_size_t
_libc.madvise.argtypes = Pointer, ctypes.c_size_t, ctypes.c_int


class MappedFile:
    """A part of a file, by default all. It stays mapped for as long as a storage is over it.

    Python's own mmap would keep a descriptor open for each shard.
    """

    def __init__(self, path: str, offset: int = 0, size: int | None = None) -> None:
        self.path, self.offset = os.path.abspath(path), offset
        #: None for a file that this process writes.
        self.version: tuple[int, int, int] | None = _version(self.path)
        with open(path, "rb") as file:
            available = os.fstat(file.fileno()).st_size - offset
            self.size = available if size is None else size
            if self.size > available:
                raise ValueError(f"{path} has only {available} of the {size} bytes that are wanted")
            terms = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
            self.address: int = _libc.mmap(None, self.size, *terms, file.fileno(), offset)
            if self.address == -1:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
        # Tensors may use it for as long as the interpreter runs.
        weakref.finalize(self, _libc.munmap, self.address, self.size).atexit = False  # type: ignore[misc]
        _files[self.address] = self
        protect(*self.version[:2])

    def storage(self, start: int, size: int) -> UntypedStorage:
        # ctypes keeps a class for each length, so all of a file's storages use one.
        contents = (ctypes.c_char * self.size).from_address(self.address)
        vars(contents)["owner"] = self
        bytes_ = torch.frombuffer(contents, dtype=torch.uint8, offset=start, count=size)
        return bytes_.untyped_storage()


_files: weakref.WeakValueDictionary[int, MappedFile] = weakref.WeakValueDictionary()


def drop_pages(address: int, size: int) -> None:
    """They are read from their file when they are next used, so writes to them are lost."""
    _libc.madvise(address, size, mmap.MADV_DONTNEED)


class Extent(NamedTuple):
    """Some bytes of a mapped file."""

    file: MappedFile
    start: int
    size: int

    def _pages(self, margin: int = 0) -> tuple[int, bytes]:
        """Where the first page starts in the file's mapping, and the state of each page."""
        first = max(self.start - margin, 0) // mmap.PAGESIZE
        end = -(-min(self.start + self.size + margin, self.file.size) // mmap.PAGESIZE)
        with open("/proc/self/pagemap", "rb", buffering=0) as page_map:
            at = 8 * (self.file.address // mmap.PAGESIZE + first)
            entries = os.pread(page_map.fileno(), 8 * (end - first), at)
        return first * mmap.PAGESIZE, entries[7::8].translate(_PAGE_STATES)

    def is_written(self) -> bool:
        try:
            return b"w" in self._pages()[1]
        except OSError:
            # Some sandboxes have no page map. A copy is always right.
            return True

    def drop_clean_pages(self) -> None:
        """Takes what was only read out of the process's memory. Nobody may write meanwhile."""
        try:
            start, states = self._pages(_FAULT_AROUND)
        except OSError:
            return
        for run in re.finditer(rb"\.+", states):
            at, size = start + run.start() * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE
            drop_pages(self.file.address + at, size)

    def as_home(self) -> tg_home_info | None:
        """None if these bytes have been written, or the file's name now stands for others."""
        file = self.file
        try:
            is_same = file.version in (None, _version(file.path))
        except FileNotFoundError:
            is_same = False
        if not is_same or self.is_written():
            return None
        path = os.fsencode(file.path)
        return tg_home_info(size=self.size, path=path, offset=file.offset + self.start)


def extent_of(memory: UntypedStorage, start: int = 0, size: int | None = None) -> Extent | None:
    """Where these bytes of the storage lie in a MappedFile, if they do."""
    if not _files or memory.resizable() or memory.device.type != "cpu":
        return None
    address = torch._C.StorageBase.data_ptr(memory) + start  # type: ignore[attr-defined]
    for file in list(_files.values()):
        if 0 <= address - file.address < file.size:
            return Extent(file, address - file.address, memory.nbytes() if size is None else size)
    return None


def extent_of_tensor(tensor: Tensor) -> Extent | None:
    """None also unless it is contiguous."""
    if not tensor.is_contiguous() or tensor.numel() == 0:
        return None
    start = int(tensor.storage_offset()) * tensor.element_size()
    return extent_of(tensor.untyped_storage(), start, tensor.nbytes)


def drop_read_only_pages() -> None:
    """Those of all the files that the process has mapped shared and read-only, as NumPy does."""
    with open("/proc/self/maps", "rb") as maps:
        found = re.findall(rb"^(\w+)-(\w+) r--s .* /(?!dev/)", maps.read(), re.MULTILINE)
    for start, end in found:
        drop_pages(int(start, 16), int(end, 16) - int(start, 16))
