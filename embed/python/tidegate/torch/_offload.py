"""The one call."""

import os
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from tidegate import _c
from tidegate._runtime import runtime_of
from tidegate._tracer import open_tracer
from tidegate.torch import _total
from tidegate.torch._budget import Policy
from tidegate.torch._budget_handle import BudgetHandle
from tidegate.torch._budget_residence import BudgetResidence
from tidegate.torch._checkpoint import Entry, find_entries
from tidegate.torch._ddp import watch_ddp
from tidegate.torch._handle import Handle
from tidegate.torch._host_memory import HostOptions, default_host_budget
from tidegate.torch._lending import watch_borrowers
from tidegate.torch._memory import CPU
from tidegate.torch._meta import compute_values
from tidegate.torch._pager import Kind, kind_of
from tidegate.torch._patches import hide_from_ddp, is_wrapped
from tidegate.torch._raw_pointers import watch_exports
from tidegate.torch._residence import plain_tensors
from tidegate.torch._steps import watch_steps
from tidegate.torch._survey import Storage, Weight, check_supported, find_storages, find_weights
from tidegate.torch._total_handle import TotalHandle
from tidegate.torch._total_residence import TotalResidence, check_room


def offload(
    model: nn.Module,
    budget: int | float | str | None = None,
    *,
    total_budget: int | float | str | None = None,
    device: torch.device | str | int | None = None,
    host_budget: int | float | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trainable: Literal["auto", "device", "home"] = "auto",
    split_above: int | float | str | None = None,
    trace: bool = False,
) -> Handle:
    """Makes a model run and train within a device's memory, with unchanged results.

    With neither number, the total is what the device has free. An error leaves the model untouched.

    Args:
        model: It is changed in place, and its parameters stay the same objects.
        budget: The most of its parameters and buffers that are on the device: bytes, or a size
            such as "512MiB" or "1.5GB".
        total_budget: The most that all of PyTorch's tensors take of the device: weights,
            activations, gradients, optimizers' state and any others. The models there share it,
            and the latest number counts. It installs the allocator.
        device: Where it computes. By default the current GPU, or with none the CPU.
        host_budget: How much may live in host memory; the rest goes to the disk. By default half
            of the machine's or the container's memory for a GPU, which all models share, and none
            for the CPU.
        spill_dir: A folder on that disk.
        checkpoint: A .safetensors file, its index, or their folder. The weights that it has are
            read from it as they are needed, so the model may be on the meta device.
        trainable: Whether weights that require a gradient stay on the "device", or live at "home"
            with their gradients. "auto" keeps them on the device if they fit.
        split_above: Subtrees up to this size move as one unit. By default each leaf is a unit.
        trace: Whether to record what the handle's `write_trace()` and `write_snapshot()` write.

    Raises:
        tidegate.BudgetError: A number is too small. Its `smallest_budget` would do.
        TypeError: A weight is of a kind that is not supported, such as a sparse one.
        ValueError: The model is offloaded already, or does not match the checkpoint.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if trainable not in ("auto", "device", "home"):
        raise ValueError(f'trainable is {trainable!r}, but must be "auto", "device" or "home"')
    for argument, path in (("spill_dir", spill_dir), ("checkpoint", checkpoint)):
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"{argument} must be a path, not {path!r}")
    if spill_dir is not None and not os.path.isdir(spill_dir):
        raise ValueError(f"spill_dir: {os.fspath(spill_dir)} is not a folder")
    target = _choose_device(device)
    limit = None if budget is None else _c.size("budget", budget)
    total_limit = None if total_budget is None else _c.size("total_budget", total_budget)
    threshold = 0 if split_above is None else _c.size("split_above", split_above)
    chooses_host = host_budget is not None or spill_dir is not None
    shares_host_budget = host_budget is None and target != CPU
    if host_budget is None:
        host_budget = 0 if target == CPU else default_host_budget()
    host_limit = _c.size("host_budget", host_budget)
    for name, module in model.named_modules():
        if is_wrapped(module, "_apply"):
            called = f'module "{name}"' if name else f"this {type(model).__name__}"
            raise ValueError(f"{called} is already offloaded. Call remove() on its handle first")

    tracer = open_tracer(trace)
    check_supported(model)
    with plain_tensors():
        weights = find_weights(model)
        storages = find_storages(weights)
    for storage in storages:
        if kind_of(storage.memory) == Kind.FOREIGN_WEIGHT:
            raise ValueError(f'"{storage.name}" is shared with a model that is already offloaded')
    folder = None if spill_dir is None else os.path.abspath(spill_dir)
    host = HostOptions(host_limit, folder, shares_host_budget)

    watch_exports()
    handle: Handle
    if limit is not None and total_limit is None and _total.total_of(target) is None:
        granule = _host_granule(storages) if target == CPU else runtime_of(str(target)).granule()
        policy = Policy(limit, trainable, threshold, granule)
        division = policy.divide(model, storages)
        values = _find_values(model, weights, checkpoint)
        own = BudgetResidence(model, weights, target, policy, host, tracer)
        handle, streamed = BudgetHandle(own, tracer), division.streamed
        take_in = partial(own.take_in, weights, values, division)
    else:
        values = _find_values(model, weights, checkpoint)
        keeps = trainable == "device"
        with _total.changing:
            total = _open_total(target, trace)
            # A mapped checkpoint's pages count as free already.
            here = sum(s.size for s in storages if s.memory.device == CPU and s.memory.resizable())
            room = total.limit_for(total_limit, here)
            check_room(storages, room, total.granule, limit, keeps)
            member = total.join(room, total_limit is not None, limit, host, chooses_host)
        shared = TotalResidence(model, weights, total, member, keeps)
        handle, streamed = TotalHandle(shared, limit), storages
        take_in = partial(shared.take_in, weights, values)
    try:
        take_in()
        # Each rank has read the same checkpoint, and a broadcast would copy it to the spill file.
        loaded = [w for s in streamed for w in s.weights if w in values and not w.is_buffer]
        hide_from_ddp(model, {name: weight.tensor for weight in loaded for name in weight.names})
        return handle
    except BaseException:
        handle.remove()
        raise


def _open_total(device: torch.device, trace: bool) -> _total.Total:
    total = _total.open_total(device, trace)
    watch_borrowers()
    watch_steps()
    watch_ddp()
    return total


def _choose_device(device: torch.device | str | int | None) -> torch.device:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(
            "cpu" if device == "host" else f"cuda:{device}" if isinstance(device, int) else device
        )
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f'device is "{device}", but must be "auto", "cpu", "cuda" or "cuda:N"')
    if chosen.type == "cpu":
        return CPU
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f'device is "{chosen}", but PyTorch finds {torch.cuda.device_count()} CUDA devices'
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def _host_granule(storages: list[Storage]) -> int:
    """Huge pages are faster, but a small model would be lost in them."""
    model_size = sum(storage.size for storage in storages)
    return min(max(1 << (model_size >> 9).bit_length(), 4 << 10), 2 << 20)


def _find_values(
    model: nn.Module, weights: list[Weight], checkpoint: str | os.PathLike[str] | None
) -> dict[Weight, Entry | Tensor]:
    part = next((weight for weight in weights if weight.is_part), None)
    if part is not None and checkpoint is not None:
        raise TypeError(
            f'"{part.names[0]}" is quantised, so it cannot come from a checkpoint. Load the model '
            "with its own library, and give no checkpoint"
        )
    entries = {} if checkpoint is None else find_entries(model, weights, checkpoint)
    missing = [w for w in weights if w.tensor.is_meta and w.tensor.numel() and w not in entries]
    return {**entries, **compute_values(model, missing, checkpoint and os.fspath(checkpoint))}
