"""A temporary file for the tensors that a loader computes. It is their home from then on."""

import ctypes
import mmap
import os

from torch import UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from tidegate import _c
from tidegate._c import api
from tidegate.torch._mapped_files import Extent, MappedFile, drop_pages
from tidegate.torch._pager import swap_memory

_FIRST_WINDOW = 256 << 20
# FALLOC_FL_PUNCH_HOLE, which needs FALLOC_FL_KEEP_SIZE.
_PUNCH_HOLE = 0x3


class StagingFile:
    """It has no name, and lasts for as long as a storage or a home is over it.

    It must not be written once it is a home, since a home refuses a file that has changed.
    """

    def __init__(self, folder: str | None) -> None:
        descriptor = ctypes.c_int32()
        api.tg_spill_file_open(_c.text(folder), ctypes.byref(descriptor))
        self._file = open(descriptor.value, "r+b", buffering=0)  # noqa: SIM115
        #: The file is mapped in a few parts, each twice as large as the last.
        self._window: MappedFile | None = None
        self._used = 0
        self._places: dict[StorageWeakRef, Extent] = {}

    def take(self, storage: UntypedStorage) -> None:
        """Copies the storage here, and points it at the copy. Nobody may have its address."""
        size = storage.nbytes()
        place = self._allocate(size)
        contents = memoryview((ctypes.c_char * size).from_address(storage.data_ptr()))
        written = 0
        while written < size:
            at = place.file.offset + place.start + written
            try:
                written += os.pwrite(self._file.fileno(), contents[written:], at)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"converted weights cannot be written to the spill file: {error.strerror}. "
                    "Give a spill_dir on a disk with more room",
                ) from None
        swap_memory(storage, place.file.storage(place.start, size))
        key = StorageWeakRef(storage)
        if key in self._places:
            self._release(self._places[key])
        self._places[key] = place

    def release_dead(self) -> None:
        """Gives back the disk space of the storages that have died."""
        for key in [key for key in self._places if key.expired()]:
            self._release(self._places.pop(key))

    def _allocate(self, size: int) -> Extent:
        size += -size % mmap.PAGESIZE
        last = self._window
        if last is None or self._used + size > last.size:
            offset = 0 if last is None else last.offset + last.size
            length = max(size, _FIRST_WINDOW, offset)
            self._file.truncate(offset + length)
            last = MappedFile(f"/proc/self/fd/{self._file.fileno()}", offset, length)
            last.version = None
            # The path is valid only while this descriptor is open.
            vars(last)["owner"] = self._file
            self._window, self._used = last, 0
        self._used += size
        return Extent(last, self._used - size, size)

    def _release(self, place: Extent) -> None:
        drop_pages(place.file.address + place.start, place.size)
        hole = ctypes.c_int64(place.file.offset + place.start), ctypes.c_int64(place.size)
        # A file system that cannot do this keeps the space until the file is closed.
        ctypes.CDLL(None).fallocate(self._file.fileno(), _PUNCH_HOLE, *hole)
