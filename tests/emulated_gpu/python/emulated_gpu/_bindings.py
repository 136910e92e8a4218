"""Points NVIDIA's Python bindings, which CuPy, Numba and RMM call, at the emulated GPU.

The bindings have a static copy of the real runtime, which cannot start on the stand-in driver. But
Cython modules call each other through tables of function pointers, and those can be changed before
any other module reads them.
"""

import ctypes
import re
import sys

from emulated_gpu._native import driver_function, runtime

MODULES = "cuda.bindings._internal.driver", "cuda.bindings._internal.runtime"

_NOT_SUPPORTED = 801
_ALIASES = {
    "cudaGraphInstantiate": "cudaGraphInstantiateWithFlags",
    "getLocalRuntimeVersion": "cudaRuntimeGetVersion",
}

_set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
_refusals = []


def _exported(name):
    return ctypes.cast(getattr(runtime, name, None), ctypes.c_void_p).value


def _refusal(name):
    @ctypes.CFUNCTYPE(ctypes.c_int)
    def refuse():
        print(f"emulated GPU: {name} is not emulated", file=sys.stderr)
        return _NOT_SUPPORTED

    _refusals.append(refuse)
    return ctypes.cast(refuse, ctypes.c_void_p).value


def install(module):
    table, addresses = module.__pyx_capi__, {}
    for key, capsule in table.items():
        name = _ALIASES.get(key[1:], key[1:])
        if not name.startswith("cu"):
            continue
        # The stand-in's names have no version. Where both forms exist, their parameters differ.
        plain = re.sub(r"_v\d$", "", name)
        if f"_{plain}" in table:
            plain = name
        addresses[f"_{key}"] = _exported(name) or driver_function(plain.encode()) or _refusal(name)
        _set_pointer(capsule, addresses[f"_{key}"])
    # cuda.core, under Numba, copies its own table from this.
    module._inspect_function_pointers = lambda: addresses
