"""The one call."""

import os
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from tidegate import _c
from tidegate._errors import BudgetError
from tidegate._offloader import Offloader
from tidegate._runtime import runtime_of
from tidegate._tracer import open_tracer
from tidegate.torch._budget import Division
from tidegate.torch._checkpoint import Entry, find_entries
from tidegate.torch._handle import Handle
from tidegate.torch._homes import Homes, default_host_budget, release_freed_memory, shared_homes
from tidegate.torch._memory import CPU
from tidegate.torch._meta import compute_values
from tidegate.torch._optimizer_steps import bound_optimizer_steps
from tidegate.torch._patches import is_wrapped
from tidegate.torch._placement import Sources, move, point
from tidegate.torch._streamer import Streamer
from tidegate.torch._survey import Storage, Weight, find_storages, find_units, find_weights

_STAGING = 24 << 20
_LEAST_PINNED = 1 << 20


def offload(
    model: nn.Module,
    budget: int | float | str,
    *,
    device: torch.device | str | int | None = None,
    host_budget: int | float | str | None = None,
    spill_dir: str | os.PathLike[str] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    trainable: Literal["auto", "device", "home"] = "auto",
    split_above: int | float | str | None = None,
    trace: bool = False,
) -> Handle:
    """Makes a model run and train with no more than `budget` of its weights on the device.

    The budget covers parameters and buffers, and not activations, gradients that autograd holds,
    a torch.optim optimizer's state or DDP's buckets. An error leaves the model untouched.

    Args:
        model: It is changed in place, and its parameters stay the same objects.
        budget: Bytes, or a size such as "512MiB" or "1.5GB".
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
        tidegate.BudgetError: The budget is too small. Its `smallest_budget` would do.
        TypeError: A weight is of a kind that is not supported, such as a quantised one.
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
    limit = _c.size("budget", budget)
    threshold = 0 if split_above is None else _c.size("split_above", split_above)
    shares_host_budget = host_budget is None and target != CPU
    if host_budget is None:
        host_budget = 0 if target == CPU else default_host_budget()
    host_limit = _c.size("host_budget", host_budget)
    for name, module in model.named_modules():
        if is_wrapped(module, "_apply"):
            called = f'module "{name}"' if name else f"this {type(model).__name__}"
            raise ValueError(f"{called} is already offloaded. Call remove() on its handle first")

    tracer = open_tracer(trace)
    weights = find_weights(model)
    storages = find_storages(weights)
    runtime = runtime_of("host" if target == CPU else str(target), tracer)
    granule = _host_granule(storages) if target == CPU else runtime.granule()
    division = _divide(model, storages, limit, trainable, threshold, granule)
    within = shared_homes(host_limit) if shares_host_budget else None
    homes = Homes(host_limit, spill_dir and os.path.abspath(spill_dir), within)
    values = _find_values(model, weights, checkpoint)
    sources = Sources(homes, values)
    with torch.inference_mode(False), torch.no_grad():
        kept = [sources.on_device(storage, target) for storage in division.kept]
        streamed = [sources.at_home(storage) for storage in division.streamed]
    streamer = None
    if streamed:
        # The cache takes what the homes leave of the limit. Staging is needed even with none left.
        cache = max(host_limit, _LEAST_PINNED) if host_limit else 0
        cache = cache if target == CPU else max(cache, _STAGING)
        offloader = Offloader(runtime, limit - division.kept_bytes, granule, homes, cache)
        check = partial(division.check, limit)
        streamer = Streamer(offloader, target, division.streamed, streamed, division.units, check)
        offloader.plan()

    # Nothing fails from here on.
    origins = {weight: weight.tensor.device for weight in weights}
    for storage, memory in zip(division.kept + division.streamed, [*kept, *streamed], strict=True):
        if memory is not None:
            move(storage, memory)
    for weight in weights:
        if weight.tensor.numel() == 0 and weight.tensor.device != target:
            point(weight.tensor, torch.empty_like(weight.tensor, device=target))
    release_freed_memory()
    bound_optimizer_steps(sum(storage.size for storage in division.streamed))
    return Handle(model, target, limit, division, origins, values, homes, streamer, tracer)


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


def _divide(
    model: nn.Module,
    storages: list[Storage],
    budget: int,
    trainable: str,
    split_above: int,
    granule: int,
) -> Division:
    """The first way that fits, from the fastest to the smallest."""
    ways = []
    if trainable != "home" or not any(storage.trainable for storage in storages):
        ways.append(storages)
    if trainable != "home":
        ways.append([storage for storage in storages if storage.trainable])
    if trainable != "device":
        ways.append([])
    errors = []
    for kept in ways:
        staying = set(kept)
        streamed = [storage for storage in storages if storage not in staying]
        units = find_units(model, streamed, split_above) if streamed else []
        division = Division(kept, streamed, units, granule)
        try:
            division.check(budget)
        except BudgetError as error:
            errors.append(error)
        else:
            return division
    raise min(errors, key=lambda error: error.smallest_budget or 0)


def _find_values(
    model: nn.Module, weights: list[Weight], checkpoint: str | os.PathLike[str] | None
) -> dict[Weight, Entry | Tensor]:
    entries = {} if checkpoint is None else find_entries(model, weights, checkpoint)
    missing = [w for w in weights if w.tensor.is_meta and w.tensor.numel() and w not in entries]
    return {**entries, **compute_values(model, missing, checkpoint and os.fspath(checkpoint))}
