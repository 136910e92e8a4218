"""The few functions of CUDA's driver that order the streams of CuPy, Numba and RMM."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_int, c_uint, c_uint64, c_void_p

from tidegate._errors import Error

#: The handles that name a default stream. The first two are the same stream.
NULL_STREAM, LEGACY_STREAM, PER_THREAD_STREAM = 0, 1, 2

_LEGACY_STREAM_FORM = 1
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2
_CAPTURE_MODE_RELAXED = 2

# The version of CUDA that gave each function the parameters that are used here.
_VERSIONS = {
    "cuCtxPopCurrent": 4000,
    "cuCtxPushCurrent": 4000,
    "cuCtxRecordEvent": 12050,
    "cuCtxSynchronize": 2000,
    "cuDeviceGet": 2000,
    "cuDeviceGetCount": 2000,
    "cuDevicePrimaryCtxGetState": 7000,
    "cuDevicePrimaryCtxRetain": 7000,
    "cuEventCreate": 2000,
    "cuEventRecord": 2000,
    "cuGetErrorName": 6000,
    "cuInit": 2000,
    "cuStreamCreate": 2000,
    "cuStreamIsCapturing": 10000,
    "cuStreamWaitEvent": 3020,
    "cuThreadExchangeStreamCaptureMode": 10010,
}


@functools.cache
def _find(name: str) -> Callable[..., int] | None:
    """None if the driver is too old to have it."""
    try:
        look_up = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    except (OSError, AttributeError) as error:
        raise Error(f"there is no driver for CUDA 12 or later: {error}") from None
    address = c_void_p()
    status = look_up(
        name.encode(), byref(address), _VERSIONS[name], c_uint64(_LEGACY_STREAM_FORM), None
    )
    return ctypes.CFUNCTYPE(c_int)(address.value) if status == 0 and address.value else None


def _status_of(name: str, *arguments: object) -> int:
    function = _find(name)
    if function is None:
        raise Error(f"the CUDA driver has no {name}")
    return function(*arguments)


def _call(name: str, *arguments: object) -> None:
    if status := _status_of(name, *arguments):
        text = ctypes.c_char_p()
        _status_of("cuGetErrorName", status, byref(text))
        raise Error(f"{name} failed: {text.value.decode() if text.value else status}")


def device_count() -> int:
    count = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    return count.value


def _device(index: int) -> c_int:
    device = c_int()
    _call("cuDeviceGet", byref(device), index)
    return device


def started_devices() -> list[int]:
    """Those on which this process has a context."""

    def is_started(index: int) -> bool:
        active = c_int()
        _call("cuDevicePrimaryCtxGetState", _device(index), byref(c_uint()), byref(active))
        return bool(active.value)

    return list(filter(is_started, range(device_count())))


class RelaxedCapture:
    """In its `with` block, cudaMalloc() does not break a graph's capture."""

    def __enter__(self) -> None:
        self._mode = c_int(_CAPTURE_MODE_RELAXED)
        _call("cuThreadExchangeStreamCaptureMode", byref(self._mode))

    def __exit__(self, *exception: object) -> None:
        _call("cuThreadExchangeStreamCaptureMode", byref(self._mode))


class Context:
    """A GPU's primary context, retained for good. Call the methods inside `with`. Thread-safe."""

    def __init__(self, index: int) -> None:
        self._handle = c_void_p()
        _call("cuDevicePrimaryCtxRetain", byref(self._handle), _device(index))
        # A call takes an event for itself, since the collector may run a free in the middle of it.
        self._spare_events: list[c_void_p] = []

    def __enter__(self) -> None:
        _call("cuCtxPushCurrent", self._handle)

    def __exit__(self, *exception: object) -> None:
        _call("cuCtxPopCurrent", byref(c_void_p()))

    def new_stream(self) -> int:
        """A non-blocking stream, which is never destroyed."""
        stream = c_void_p()
        with RelaxedCapture():
            _call("cuStreamCreate", byref(stream), _STREAM_NON_BLOCKING)
        return stream.value or 0

    def is_capturing(self, stream: int) -> bool:
        """For the legacy stream, whether a stream that it would wait for is."""
        state = c_int()
        capture_implicit = 906
        status = _status_of("cuStreamIsCapturing", c_void_p(stream), byref(state))
        return status == capture_implicit or state.value != 0

    def make_wait(self, waiter: int, stream: int | None) -> None:
        """Puts later work on `waiter` after the work so far on `stream`, or with None on all."""
        if stream is None and _find("cuCtxRecordEvent") is None:
            _call("cuCtxSynchronize")
            return
        try:
            event = self._spare_events.pop()
        except IndexError:
            _call("cuEventCreate", byref(event := c_void_p()), _EVENT_DISABLE_TIMING)
        try:
            if stream is None:
                _call("cuCtxRecordEvent", self._handle, event)
            else:
                _call("cuEventRecord", event, c_void_p(stream))
            _call("cuStreamWaitEvent", c_void_p(waiter), event, 0)
        finally:
            self._spare_events.append(event)
