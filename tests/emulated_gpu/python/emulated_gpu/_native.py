"""The emulated CUDA runtime, which is also the driver, and its functions for tests."""

import ctypes
import os
from pathlib import Path

#: Holds the libraries. scripts/emulated_gpu.sh builds them and sets the variable.
FOLDER = Path(os.environ["TIDEGATE_EMULATED_GPU"])

# It has the real runtime's soname, so PyTorch's libraries bind to it if it is loaded first.
runtime = ctypes.CDLL(FOLDER / "libcudart.so.13", mode=ctypes.RTLD_GLOBAL)


def _declare(name, result, *parameters):
    function = runtime[f"TidegateEmulated{name}"]
    function.restype, function.argtypes = result, parameters
    return function


_text, _pointer, _int, _bool = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_bool

start = _declare("Start", _text, _int, _text, _bool, _bool)
set_granularity = _declare("SetGranularity", None, ctypes.c_uint64)
driver_function = _declare("DriverFunction", _pointer, _text)
take_race = _declare("TakeRace", _text)
calls = _declare("Calls", _text)
hold_stream = _declare("HoldStream", _pointer, _pointer, _int)
open_gate = _declare("OpenGate", None, _pointer)
