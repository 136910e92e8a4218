"""The library's two passes for AdamW over contiguous fp32 tensors, on the host or on a GPU."""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

from tidegate import _c
from tidegate._offloader import Runtime


class Update(_c.Struct):
    _fields_ = [
        ("count", ctypes.c_uint64),
        ("weights", _c.Pointer),
        ("gradient", _c.Pointer),
        ("first_moment", _c.Pointer),
        ("second_moment", _c.Pointer),
        ("bf16_weights", _c.Pointer),
        ("learning_rate", ctypes.c_double),
        ("beta1", ctypes.c_double),
        ("beta2", ctypes.c_double),
        ("epsilon", ctypes.c_double),
        ("weight_decay", ctypes.c_double),
        ("step", ctypes.c_int64),
        ("gradient_norm", ctypes.c_double),
        ("max_gradient_norm", ctypes.c_double),
    ]


_VALUES = _c.Pointer, ctypes.c_uint64, _c.Pointer
_step = _c.function("tg_adamw_step", _c.Pointer, _c.Pointer)
_step_on_stream = _c.function("tg_adamw_step_on_stream", *[_c.Pointer] * 4)
_sum = _c.function("tg_adamw_sum_squares", _c.Pointer, *_VALUES)
_sum_on_stream = _c.function("tg_adamw_sum_squares_on_stream", *[_c.Pointer] * 3, *_VALUES)
_partial_sums = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_uint64)(
    ("tg_adamw_partial_sums", _c.library)
)


@functools.lru_cache(maxsize=1)
def _open(process: int, threads: int) -> _c.Handle:
    """One for each process, because a fork leaves the threads behind."""
    return _c.Handle("adamw", threads)


def _adamw() -> _c.Handle:
    return _open(os.getpid(), torch.get_num_threads())


_runtime = functools.cache(Runtime)


def _stream(device: torch.device) -> tuple[_c.Handle, int] | None:
    """PyTorch's current stream, which also orders the freeing of any temporary tensor."""
    if device.type != "cuda":
        return None
    return _runtime(str(device)), torch.cuda.current_stream(device).cuda_stream


def sum_squares(values: torch.Tensor) -> Callable[[], float]:
    """Begins the sum, and gives a function that waits for it."""
    stream = _stream(values.device)
    if stream is None or values.numel() == 0:
        total = ctypes.c_double()
        _sum(_adamw(), values.data_ptr(), values.numel(), ctypes.byref(total))
        return lambda: total.value
    parts = values.new_empty(_partial_sums(values.numel()), dtype=torch.float64)
    _sum_on_stream(_adamw(), *stream, values.data_ptr(), values.numel(), parts.data_ptr())
    # Unlike sum(), this adds them in order, as the host does.
    return lambda: float(parts.cpu().cumsum(0)[-1])


def check(settings: Update) -> None:
    """Raises if they are out of range. REQUIRES: they have no elements."""
    _step(_adamw(), ctypes.byref(settings))


def update(settings: Update, step: int, *tensors: torch.Tensor) -> None:
    """Takes the weights, the gradient and the two moments."""
    u = Update.from_buffer_copy(settings)
    u.step, u.count = step, tensors[0].numel()
    u.weights, u.gradient, u.first_moment, u.second_moment = (t.data_ptr() for t in tensors)
    if (stream := _stream(tensors[0].device)) is None:
        _step(_adamw(), ctypes.byref(u))
    else:
        _step_on_stream(_adamw(), *stream, ctypes.byref(u))
