"""Runs the library's throughput harness on Python's steps, and carries exceptions around it."""

import ctypes
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Protocol

import torch

from tidegate import _abi, _c
from tidegate._abi import tg_trial
from tidegate.torch._schedule import count

# Neither PyTorch's allocator for the CPU nor a pluggable one has an exception of its own.
_OUT_OF_MEMORY = "DefaultCPUAllocator: ", "CUDA out of memory"
_FIELDS: dict[str, Any] = {field[0]: field[1] for field in _abi.tg_throughput_options._fields_}
_Callback, _Stop = _FIELDS["step"], _FIELDS["stop"]


class Steps(Protocol):
    def start(self, variant: str, batch_size: int) -> None: ...

    def step(self) -> tuple[_abi.tg_batch_summary, float, dict[str, float]]:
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

    def start(self, trial: tg_trial) -> None:
        if self.error is not None:  # From the last `stop`, which has no status to give.
            raise self.error
        self._steps.start(trial.variant.decode(), trial.batch_size)

    def step(self, trial: tg_trial) -> None:
        batch, trial.loader_seconds, counters = self._steps.step()
        trial.batches, trial.batch_count = ctypes.pointer(batch), 1
        named = [_abi.tg_counter(name.encode(), value) for name, value in counters.items()]
        trial.counters, trial.counter_count = (_abi.tg_counter * len(named))(*named), len(named)

    def stop(self, trial: tg_trial) -> None:
        trial.peak_allocated, trial.peak_reserved = self._steps.stop()

    def callback(self, work: Callable[[tg_trial], None]) -> Callable[[int], int]:
        """A generator's `send`, because it resumes inside its `try`.

        A signal that came while C ran is raised as soon as Python does. In a function that is
        before any `try`, and ctypes would print the exception and go on.
        """
        generator = self._serve(work)
        next(generator)
        return generator.send

    def _serve(self, work: Callable[[tg_trial], None]) -> Generator[int, int, None]:
        status = _abi.TG_OK
        trial: tg_trial | None = None
        while True:
            try:
                while True:
                    # The last keeps alive what its pointers were given, but is C's no longer.
                    _last, trial = trial, None
                    trial = tg_trial.from_address((yield status))
                    work(trial)
                    status = _abi.TG_OK
            except GeneratorExit:
                return
            except BaseException as error:
                if _is_out_of_memory(error):
                    status = _abi.TG_OUT_OF_MEMORY
                else:
                    status = _abi.TG_INTERNAL if isinstance(error, Exception) else _abi.TG_CANCELLED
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
    options = _abi.tg_throughput_options(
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
        _c.api.tg_measure_throughput(ctypes.byref(options))
    except Exception:
        if bridge.error is None:
            raise
    if bridge.error is not None:
        raise bridge.error
