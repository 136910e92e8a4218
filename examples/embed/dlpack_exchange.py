"""NumPy and PyTorch exchange tensors with Tidegate by DLPack, both ways and without a copy.

Usage: python dlpack_exchange.py path/to/libtidegate.so [numpy] [torch]
"""

import ctypes
import importlib
import sys
import weakref
from contextlib import closing
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_uint64, c_void_p, py_object
from typing import Any


class DLDataType(ctypes.Structure):
    _fields_ = (("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16))


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


UINT8 = DLDataType(code=1, bits=8, lanes=1)
# A capsule keeps only a pointer to its name, so these must stay alive.
FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"
# In a DLManagedTensorVersioned, after the version and the context.
DELETER_OFFSET = 16

new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
capsule_is = ctypes.PYFUNCTYPE(c_int32, py_object, c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
rename_capsule = ctypes.PYFUNCTYPE(c_int32, py_object, c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class Tidegate:
    """A runtime on the host, and one stream."""

    def __init__(self, path: str) -> None:
        # CDLL lets go of the interpreter's lock in each call. Producers' deleters need that.
        self.library = ctypes.CDLL(path)
        self.library.tg_last_error.restype = c_char_p
        self.runtime, self.stream = c_void_p(), c_void_p()
        # The start of a tg_runtime_options: its size, and the device.
        device = c_char_p(b"host")
        self.call(
            "runtime_open", (c_void_p * 2)(16, ctypes.cast(device, c_void_p)), byref(self.runtime)
        )
        self.call("stream_create", self.runtime, -1, b"work", byref(self.stream))

    def call(self, name: str, *arguments: object) -> None:
        if getattr(self.library, f"tg_{name}")(*arguments) != 0:
            raise RuntimeError(self.library.tg_last_error().decode())

    def empty(self, *shape: int) -> "Tensor":
        handle, extents = c_void_p(), (c_int64 * len(shape))(*shape)
        self.call(
            "dlpack_allocate", self.runtime, UINT8, len(shape), extents, self.stream, byref(handle)
        )
        return Tensor(self, handle)

    def from_dlpack(self, array: Any) -> "Tensor":
        # A tensor on CUDA would also be given stream=self.stream.value.
        capsule, handle = array.__dlpack__(max_version=(1, 0), copy=False), c_void_p()
        managed = c_void_p(capsule_pointer(capsule, FRESH))
        self.call("dlpack_import", self.runtime, managed, self.stream, byref(handle))
        rename_capsule(capsule, USED)
        return Tensor(self, handle)

    def fill(self, address: int, value: int, size: int) -> None:
        self.call("fill", self.runtime, self.stream, c_void_p(address), value, c_uint64(size))

    def close(self) -> None:
        self.call("runtime_close", self.runtime)


class Tensor:
    """Ours, with the two methods that every from_dlpack() calls."""

    def __init__(self, owner: Tidegate, handle: c_void_p) -> None:
        self.owner, self.handle, self.view = owner, handle, DLTensor()
        self.capsules: list[object] = []
        owner.call("dlpack_view", handle, byref(self.view), None)
        self.address: int = (self.view.data or 0) + self.view.byte_offset

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.view.device_type, self.view.device_id

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if max_version is None or max_version[0] < 1:
            raise BufferError("this example offers only DLPack 1; see tg_dlpack_export_legacy()")
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("this tensor is only shared, never copied")
        managed = c_void_p()
        self.owner.call("dlpack_export", self.handle, ctypes.c_ssize_t(stream or 0), byref(managed))
        self.capsules.append(new_capsule(managed, FRESH, None))
        return self.capsules[-1]

    def close(self) -> None:
        # In C, a capsule's destructor would delete what no consumer took.
        for capsule in self.capsules:
            if capsule_is(capsule, FRESH):
                managed = capsule_pointer(capsule, FRESH)
                rename_capsule(capsule, USED)
                deleter = ctypes.CFUNCTYPE(None, c_void_p).from_address(managed + DELETER_OFFSET)
                deleter(managed)
        self.owner.call("dlpack_close", self.handle)


def expect(condition: object, what: str) -> None:
    if not condition:
        sys.exit(f"failed: {what}")
    print(f"  {what}")


def address_of(array: Any) -> int:
    return int(array.data_ptr() if hasattr(array, "data_ptr") else array.ctypes.data)


def exchange(library: str, framework: Any) -> None:
    rows, columns = 4096, 4096
    with closing(Tidegate(library)) as tidegate:
        with closing(tidegate.empty(rows, columns)) as ours:
            tidegate.fill(ours.address, 7, rows * columns)
            taken = framework.from_dlpack(ours)  # Waits for the fill.
        expect(address_of(taken) == ours.address, "it takes our tensor at our address")
        expect(tuple(taken.shape) == (rows, columns) and (taken == 7).all(), "it sees our work")

        theirs = framework.zeros((rows, columns), dtype=framework.uint8)
        with closing(tidegate.from_dlpack(theirs.T)) as borrowed:
            expect(borrowed.address == address_of(theirs), "we take its tensor at its address")
            tidegate.fill(borrowed.address, 9, rows * columns)
            returned = framework.from_dlpack(borrowed)
        expect((theirs == 9).all(), "our work changes its tensor")
        theirs[0, 1] = 1
        expect(returned[1, 0] == 1, "a transposed tensor keeps its strides there and back")

        dropped = framework.zeros(rows * columns, dtype=framework.uint8)
        alive = weakref.ref(dropped)
        with closing(tidegate.from_dlpack(dropped)) as borrowed:
            del dropped
            expect(alive() is not None, "we keep a tensor that it has dropped")
            tidegate.fill(borrowed.address, 3, rows * columns)
    expect(alive() is None, "we give that back once our work is done")
    expect((taken == 7).all(), "our tensor outlives the runtime")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for name in sys.argv[2:] or ["numpy", "torch"]:
        framework = importlib.import_module(name)
        print(name, framework.__version__)
        exchange(sys.argv[1], framework)


if __name__ == "__main__":
    main()
