"""The library's two passes for AdamW over contiguous fp32 tensors, on the host or on a GPU."""

import ctypes
import functools
import os
from collections.abc import Callable

import torch

from tidegate import _c
from tidegate._abi import tg_adamw_update
from tidegate._c import api
from tidegate._runtime import runtime_of
from tidegate.torch._memory import data_address
from tidegate.torch._pager import Exposures

_Floats = ctypes.POINTER(ctypes.c_float)


@functools.lru_cache(maxsize=1)
def _open(process: int, threads: int) -> _c.Handle:
    """One for each process, because a fork leaves the threads behind."""
    return _c.Handle("adamw", threads)


def _adamw() -> _c.Handle:
    return _open(os.getpid(), torch.get_num_threads())


def _stream(device: torch.device) -> tuple[_c.Handle, int] | None:
    """PyTorch's current stream, which also orders the freeing of any temporary tensor."""
    if device.type != "cuda":
        return None
    return runtime_of(str(device)), torch.cuda.current_stream(device).cuda_stream


def _address(exposed: torch.Tensor) -> int:
    """Tensor.data_ptr() would count a paged tensor as written, or give its home."""
    return data_address(exposed) + int(exposed.storage_offset()) * exposed.element_size()


def sum_squares(values: torch.Tensor) -> Callable[[], float]:
    """Begins the sum, and gives a function that waits for it."""
    stream, count = _stream(values.device), values.numel()
    with Exposures() as exposures:
        exposures.add((), [values.untyped_storage()])
        if stream is None or count == 0:
            total = ctypes.c_double()
            api.tg_adamw_sum_squares(_adamw(), _address(values), count, ctypes.byref(total))
            return lambda: total.value
        parts = values.new_empty(api.tg_adamw_partial_sums(count), dtype=torch.float64)
        api.tg_adamw_sum_squares_on_stream(
            _adamw(), *stream, _address(values), count, _address(parts)
        )
    # Unlike sum(), this adds them in order, as the host does.
    return lambda: float(parts.cpu().cumsum(0)[-1])


def check(settings: tg_adamw_update) -> None:
    """Raises if they are out of range. REQUIRES: they have no elements."""
    api.tg_adamw_step(_adamw(), ctypes.byref(settings))


def update(settings: tg_adamw_update, step: int, *tensors: torch.Tensor) -> None:
    """Takes the weights, the gradient and the two moments."""
    u = tg_adamw_update.from_buffer_copy(settings)
    u.step, u.count = step, tensors[0].numel()
    weights, gradient, *moments = (tensor.untyped_storage() for tensor in tensors)
    with Exposures() as exposures:
        exposures.add([weights, *moments], [gradient])
        pointers = (ctypes.cast(_address(tensor), _Floats) for tensor in tensors)
        u.weights, u.gradient, u.first_moment, u.second_moment = pointers
        if (stream := _stream(tensors[0].device)) is None:
            api.tg_adamw_step(_adamw(), ctypes.byref(u))
        else:
            api.tg_adamw_step_on_stream(_adamw(), *stream, ctypes.byref(u))
