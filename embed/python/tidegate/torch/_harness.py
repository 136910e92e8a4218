"""Runs the library's throughput harness on Python's steps, and carries exceptions around it."""

import ctypes
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import torch

from tidegate import _c
from tidegate.torch._schedule import count

_CANCELLED, _INTERNAL = 1, 13
# Neither PyTorch's allocator for the CPU nor a pluggable one has an exception of its own.
_OUT_OF_MEMORY = "DefaultCPUAllocator: ", "CUDA out of memory"


class BatchSummary(ctypes.Structure):
    _fields_ = [
        ("rows", ctypes.c_int32),
        ("length", ctypes.c_int32),
        ("tokens", ctypes.c_int64),
        ("checksum", ctypes.c_uint32),
    ]


class _Counter(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p), ("value", ctypes.c_double)]


class _Trial(_c.Struct):
    _fields_ = [
        ("user", _c.Pointer),
        ("variant", ctypes.c_char_p),
        ("batch_size", ctypes.c_int64),
        ("batches", ctypes.POINTER(BatchSummary)),
        ("batch_count", ctypes.c_uint64),
        ("counters", ctypes.POINTER(_Counter)),
        ("counter_count", ctypes.c_uint64),
        ("loader_seconds", ctypes.c_double),
        ("peak_allocated", ctypes.c_uint64),
        ("peak_reserved", ctypes.c_uint64),
        ("error", ctypes.c_char_p),
    ]


_Callback = ctypes.CFUNCTYPE(ctypes.c_int32, _c.Pointer)
_Stop = ctypes.CFUNCTYPE(None, _c.Pointer)


class _Options(_c.Struct):
    _fields_ = [
        ("output", ctypes.c_char_p),
        ("variants", ctypes.POINTER(ctypes.c_char_p)),
        ("variant_count", ctypes.c_uint64),
        ("batch_sizes", ctypes.POINTER(ctypes.c_int32)),
        ("batch_size_count", ctypes.c_uint64),
        ("warmup", ctypes.c_int32),
        ("steps", ctypes.c_int32),
        ("device", ctypes.c_char_p),
        ("version_names", ctypes.POINTER(ctypes.c_char_p)),
        ("versions", ctypes.POINTER(ctypes.c_char_p)),
        ("version_count", ctypes.c_uint64),
        ("start", _Callback),
        ("step", _Callback),
        ("stop", _Stop),
    ]


_measure = _c.function("tg_measure_throughput", _c.Pointer)


class Steps(Protocol):
    def start(self, variant: str, batch_size: int) -> None: ...

    def step(self) -> tuple[BatchSummary, float, dict[str, float]]:
        """Gives the batch, the seconds spent waiting for it, and the counters."""

    def stop(self) -> tuple[int, int]:
        """Follows every start, and gives the peaks of allocated and reserved bytes."""


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.cuda.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


class _Bridge:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        #: The first that was not a result.
        self.error: BaseException | None = None

    def start(self, trial: _Trial) -> None:
        if self.error is not None:  # From the last `stop`, which has no status to give.
            raise self.error
        self._steps.start(trial.variant.decode(), trial.batch_size)

    def step(self, trial: _Trial) -> None:
        batch, trial.loader_seconds, counters = self._steps.step()
        trial.batches, trial.batch_count = ctypes.pointer(batch), 1
        named = [_Counter(name.encode(), value) for name, value in counters.items()]
        trial.counters, trial.counter_count = (_Counter * len(named))(*named), len(named)

    def stop(self, trial: _Trial) -> None:
        trial.peak_allocated, trial.peak_reserved = self._steps.stop()

    def callback(self, work: Callable[[_Trial], None]) -> Callable[[int], int]:
        """A generator's `send`, because it resumes inside its `try`.

        A signal that came while C ran is raised as soon as Python does. In a function that is
        before any `try`, and ctypes would print the exception and go on.
        """
        generator = self._serve(work)
        next(generator)
        return generator.send

    def _serve(self, work: Callable[[_Trial], None]) -> Generator[int, int, None]:
        status = 0
        trial: _Trial | None = None
        while True:
            try:
                while True:
                    # The last keeps alive what its pointers were given, but is C's no longer.
                    _last, trial = trial, None
                    trial = _Trial.from_address((yield status))
                    work(trial)
                    status = 0
            except GeneratorExit:
                return
            except BaseException as error:
                if _is_out_of_memory(error):
                    status = _c.OUT_OF_MEMORY
                else:
                    status = _INTERNAL if isinstance(error, Exception) else _CANCELLED
                    self.error = self.error or error
                if trial is not None:
                    message = f"{type(error).__name__}: {error}".removesuffix(": ")
                    trial.error = message.replace("\0", "\\0").encode(errors="backslashreplace")


def _texts(values: Sequence[str]) -> Any:
    return (ctypes.c_char_p * len(values))(*map(_c.text, values))


def run(
    functions: Steps,
    output: str | os.PathLike[str],
    variants: Sequence[str],
    batch_sizes: Sequence[int],
    warmup: int,
    steps: int,
    device: str,
    versions: Mapping[str, str],
) -> None:
    bridge = _Bridge(functions)
    sizes = [count("a batch size", size, 1, bits=32) for size in batch_sizes]
    options = _Options(
        output=_c.text(output),
        variants=_texts(variants),
        variant_count=len(variants),
        batch_sizes=(ctypes.c_int32 * len(sizes))(*sizes),
        batch_size_count=len(sizes),
        warmup=count("warmup", warmup, bits=32),
        steps=count("steps", steps, 1, bits=32),
        device=_c.text(device),
        version_names=_texts(list(versions)),
        versions=_texts(list(versions.values())),
        version_count=len(versions),
        start=_Callback(bridge.callback(bridge.start)),
        step=_Callback(bridge.callback(bridge.step)),
        stop=_Stop(bridge.callback(bridge.stop)),
    )
    try:
        _measure(ctypes.byref(options))
    except Exception:
        if bridge.error is None:
            raise
    if bridge.error is not None:
        raise bridge.error
