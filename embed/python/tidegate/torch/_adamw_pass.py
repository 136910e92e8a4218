"""The library's two passes for AdamW over contiguous fp32 tensors, on the host or on a GPU."""

import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tidegate import _c
from tidegate._abi import tg_adamw_update
from tidegate._c import Pointer, api
from tidegate._errors import Error
from tidegate._runtime import runtime_of
from tidegate.torch import _native
from tidegate.torch._exposures import Exposures
from tidegate.torch._memory import data_address, storage_id
from tidegate.torch._pager import is_paged
from tidegate.torch._total import Total, total_of

_Floats = ctypes.POINTER(ctypes.c_float)
# A launch of the norm needs about this much to keep a GPU's memory busy.
_NORM_LAUNCH = 256 << 20


class Update(NamedTuple):
    settings: tg_adamw_update
    #: An fp32 scalar on the CPU, which counts the update when it is made.
    step: Tensor
    #: The weights, the gradient and the two moments.
    tensors: tuple[Tensor, ...]

    def next_settings(self) -> tg_adamw_update:
        settings = tg_adamw_update.from_buffer_copy(self.settings)
        settings.step, settings.count = int(self.step) + 1, self.tensors[0].numel()
        return settings


class _TensorUpdate(ctypes.Structure):
    """As in embed/torch/total/adamw_update.h."""

    _fields_ = (
        ("settings", tg_adamw_update),
        ("storages", Pointer * 4),
        ("offsets", ctypes.c_size_t * 4),
        ("step", Pointer),
    )


@functools.cache
def _open(process: int, threads: int) -> _c.Handle:
    """One for each process, because a fork leaves the threads behind. Deferred updates use it."""
    return _c.Handle("adamw", threads)


def _adamw() -> _c.Handle:
    return _open(os.getpid(), torch.get_num_threads())


def _stream(device: torch.device) -> tuple[_c.Handle, int]:
    """PyTorch's current stream, which also orders the freeing of any temporary tensor."""
    return runtime_of(str(device)), torch.cuda.current_stream(device).cuda_stream


def _offset(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def _address(exposed: Tensor) -> int:
    """Tensor.data_ptr() would count a paged tensor as written, or give its home."""
    return data_address(exposed) + _offset(exposed)


def _launches(gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Those of one launch have to be on the device together."""
    total = total_of(gradients[0].device)
    most = _NORM_LAUNCH if total is None else min(_NORM_LAUNCH, total.limit // 16)
    launch: list[Tensor] = []
    size = 0
    for gradient in gradients:
        more = most if is_paged(gradient) else 4 * gradient.numel()
        if launch and size + more > most:
            yield launch
            launch, size = [], 0
        launch.append(gradient)
        size += more
    yield launch


def _sums_on_a_gpu(gradients: Sequence[Tensor], dense: Callable[[Tensor], Tensor]) -> list[float]:
    counts = [api.tg_adamw_partial_sums(gradient.numel()) for gradient in gradients]
    parts, done = gradients[0].new_empty(sum(counts), dtype=torch.float64), 0
    for launch in _launches(gradients):
        values = [dense(gradient) for gradient in launch]
        with Exposures() as exposures:
            exposures.add([parts.untyped_storage()], [v.untyped_storage() for v in values])
            api.tg_adamw_sum_squares_many(
                _adamw(),
                *_stream(parts.device),
                (Pointer * len(values))(*map(_address, values)),
                (ctypes.c_uint64 * len(values))(*(v.numel() for v in values)),
                len(values),
                _address(parts[done:]),
            )
        done += sum(api.tg_adamw_partial_sums(v.numel()) for v in values)
    # Unlike sum(), this adds them in order, as the host does.
    return [float(own.cumsum(0)[-1]) if len(own) else 0.0 for own in parts.cpu().split(counts)]


def _sum_on_the_host(values: Tensor) -> float:
    result = ctypes.c_double()
    with Exposures() as exposures:
        exposures.add((), [values.untyped_storage()])
        api.tg_adamw_sum_squares(_adamw(), _address(values), values.numel(), ctypes.byref(result))
    return result.value


def sums_of_squares(gradients: Sequence[Tensor], dense: Callable[[Tensor], Tensor]) -> list[float]:
    """That of `dense(gradient)` for each, which is contiguous fp32. It waits once for each GPU."""
    places: dict[torch.device, list[int]] = defaultdict(list)
    for place, gradient in enumerate(gradients):
        places[gradient.device].append(place)
    sums: dict[int, float] = {}
    for device, own in places.items():
        if device.type == "cuda":
            sums.update(zip(own, _sums_on_a_gpu([gradients[p] for p in own], dense), strict=True))
        else:
            sums.update((place, _sum_on_the_host(dense(gradients[place]))) for place in own)
    return [sums[place] for place in range(len(gradients))]


def check(settings: tg_adamw_update) -> None:
    """Raises if they are out of range. REQUIRES: they have no elements."""
    api.tg_adamw_step(_adamw(), ctypes.byref(settings))


def _update_together(updates: Sequence[Update]) -> None:
    device = updates[0].tensors[0].device
    prepared = [update.next_settings() for update in updates]
    with Exposures() as exposures:
        for update, u in zip(updates, prepared, strict=True):
            weights, gradient, *moments = (tensor.untyped_storage() for tensor in update.tensors)
            exposures.add([weights, *moments], [gradient])
            pointers = (ctypes.cast(_address(tensor), _Floats) for tensor in update.tensors)
            u.weights, u.gradient, u.first_moment, u.second_moment = pointers
            if device.type == "cpu":
                api.tg_adamw_step(_adamw(), ctypes.byref(u))
        if device.type == "cuda":
            addresses = (Pointer * len(prepared))(*map(ctypes.addressof, prepared))
            api.tg_adamw_step_many(_adamw(), *_stream(device), addresses, len(prepared))
    torch._foreach_add_([update.step for update in updates], 1)


def _update_paged(update: Update) -> None:
    weights, *others = update.tensors
    with Exposures() as exposures:
        try:
            exposures.add([weights.untyped_storage()])
        except Error:
            # A table or fused experts may be larger than the budget. If the cause is another, the
            # copy meets it again.
            copy = weights.detach().clone()
            _update_together([update._replace(tensors=(copy, *others))])
            weights.detach().copy_(copy)
        else:
            _update_together([update])


def _update_under(total: Total, updates: Sequence[Update], may_defer: bool) -> None:
    array = (_TensorUpdate * len(updates))()
    for native, update in zip(array, updates, strict=True):
        native.settings, native.step = update.next_settings(), _address(update.step)
        native.storages[:] = [storage_id(tensor) for tensor in update.tensors]
        native.offsets[:] = [_offset(tensor) for tensor in update.tensors]
    count = ctypes.c_size_t(len(updates))
    _native.call("total_adamw", total, _adamw(), array, count, may_defer)


def update(updates: Sequence[Update], may_defer: bool) -> None:
    """Under a total, `may_defer` lets each wait until one of its tensors is next used."""
    by_device: dict[torch.device, list[Update]] = defaultdict(list)
    for one in updates:
        if any(map(is_paged, one.tensors)):
            _update_paged(one)
        else:
            by_device[one.tensors[0].device].append(one)
    for device, own in by_device.items():
        if (total := total_of(device)) is not None:
            _update_under(total, own, may_defer)
        else:
            _update_together(own)
