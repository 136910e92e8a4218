"""The one call."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from tidegate._runtime import runtime_of
from tidegate._tracer import open_tracer
from tidegate.torch import _tags, _total
from tidegate.torch._budget import Policy
from tidegate.torch._budget_handle import BudgetHandle
from tidegate.torch._budget_residence import BudgetResidence
from tidegate.torch._components import Components, models_in, roots_of
from tidegate.torch._conversion import residence_of
from tidegate.torch._ddp import watch_ddp
from tidegate.torch._handle import Handle, handles_in
from tidegate.torch._lending import watch_borrowers
from tidegate.torch._memory import CPU
from tidegate.torch._options import (
    Device,
    Options,
    Path,
    Size,
    Trainable,
    check_path,
    parse_options,
)
from tidegate.torch._pager import Kind, kind_of
from tidegate.torch._patches import hide_from_ddp
from tidegate.torch._raw_pointers import watch_exports
from tidegate.torch._residence import is_mapped, plain_tensors
from tidegate.torch._steps import watch_steps
from tidegate.torch._survey import Storage, check_supported, find_storages, find_weights
from tidegate.torch._total_handle import TotalHandle
from tidegate.torch._total_residence import TotalResidence, check_room
from tidegate.torch._values import find_values


def offload(
    model: object,
    budget: Size | None = None,
    *,
    total_budget: Size | None = None,
    device: Device | None = None,
    host_budget: Size | None = None,
    spill_dir: Path | None = None,
    checkpoint: Path | None = None,
    trainable: Trainable = "auto",
    split_above: Size | None = None,
    trace: bool = False,
) -> Handle:
    """Makes a model run and train within a device's memory, with unchanged results.

    With neither number, the total is what the device has free. An error leaves the model untouched.

    Args:
        model: A module, a diffusers pipeline, or a list or dict of those, which then share the
            budget. It is changed in place, and its parameters stay the same objects.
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
        checkpoint: A .safetensors file, its index, or their folder. The model's weights are read
            from it as they are needed, so the model may be on the meta device.
        trainable: Whether weights that require a gradient stay on the "device", or live at "home"
            with their gradients. "auto" keeps them on the device if they fit.
        split_above: Subtrees up to this size move as one unit. By default each leaf is a unit.
        trace: Whether to record what the handle's `write_trace()` and `write_snapshot()` write.

    Raises:
        tidegate.BudgetError: A number is too small. Its `smallest_budget` would do.
        TypeError: A weight is of a kind that is not supported, such as a sparse one.
        ValueError: The model is offloaded already, or does not match the checkpoint, or the total
            is above the allocator's budget.
    """
    check_path("checkpoint", checkpoint)
    options = parse_options(
        budget, total_budget, device, host_budget, spill_dir, trainable, split_above, trace
    )
    return offload_with(options, model, checkpoint)


def offload_with(options: Options, given: object, checkpoint: Path | None = None) -> Handle:
    if isinstance(given, nn.Module):
        for name, module in given.named_modules():
            if residence_of(module) is not None:
                called = f'module "{name}"' if name else f"this {type(given).__name__}"
                raise ValueError(
                    f"{called} is already offloaded. Call remove() on its handle first"
                )
        return _offload_module(options, given, checkpoint)
    models = list(models_in(given))
    if not models:
        raise ValueError(f"this {type(given).__name__} has no torch.nn.Module to offload")
    handles = list(dict.fromkeys(h for _, model in models for h in handles_in(model)))
    if not handles:
        return _offload_module(options, Components(models), checkpoint)
    if checkpoint is not None:
        raise ValueError("some of the models are already offloaded, so give no checkpoint")
    return _join(options, models, handles)


def _join(options: Options, models: list[tuple[str, nn.Module]], handles: list[Handle]) -> Handle:
    """Models that share a component share its budget, and the latest numbers count."""
    for residence in (handle._residence for handle in handles):
        if residence.device != options.device:
            raise ValueError(
                f"some of the models are offloaded to {residence.device}, so the others cannot go "
                f"to {options.device}. Give the same device"
            )
    totals = [handle for handle in handles if isinstance(handle, TotalHandle)]
    if len(handles) == 1 and (totals or options.total_budget is None):
        _extend(handles[0], options, models)
        return handles[0]
    if options.total_budget is None and not totals:
        raise ValueError(
            f"the models already have {len(handles)} budgets of their own, which cannot become "
            "one. Give each a total_budget instead, which they share, or offload them together"
        )
    if len(handles) > 1 and options.budget is not None:
        raise ValueError(
            "the models were offloaded apart, so they cannot share one budget. Give only a "
            "total_budget, or call remove() on their handles first"
        )
    new = [(name, model) for name, model in models if not handles_in(model)]
    if new and options.budget is None:
        return _offload_module(options, Components(new), None)
    if not totals:
        raise ValueError(
            "models that were offloaded with only a budget cannot take a total_budget. Call "
            "remove() on their handle first"
        )
    for handle in handles:
        _check_same_settings(options, handle._options)
    totals[0]._residence.set_limit(Components(models), options.total_budget, None)
    return totals[0]


def _check_same_settings(options: Options, first: Options) -> None:
    """A later call may repeat these, or leave them out."""
    differs = {
        "host_budget or spill_dir": options.chooses_host and options.host != first.host,
        "trainable": options.trainable not in ("auto", first.trainable),
        "split_above": options.split_above not in (0, first.split_above),
        "trace": options.trace and not first.trace,
    }
    if names := [name for name, is_different in differs.items() if is_different]:
        raise ValueError(
            f"the models are already offloaded, so {' and '.join(names)} cannot change. Give what "
            "the first call gave, or call remove() on their handle first"
        )


def _extend(handle: Handle, options: Options, models: list[tuple[str, nn.Module]]) -> None:
    """Puts the models under the handle, with the numbers that are given."""
    _check_same_settings(options, handle._options)
    residence = handle._residence
    before = residence.model
    known = before.named_children() if isinstance(before, Components) else []
    components = Components([*known, *models, *(("model", root) for root in roots_of(before))])
    check_supported(components)
    with ExitStack() as undo:
        if isinstance(residence, TotalResidence):
            total = residence.total
            limit = total.limit, total.is_explicit
            residence.set_limit(components, options.total_budget, options.budget)
            undo.callback(total.count_older_tensors)
            undo.callback(total.set_limit, *limit)
            residence.extend_within(components, options.budget)
        elif isinstance(residence, BudgetResidence):
            undo.callback(setattr, residence, "policy", residence.policy)
            if options.budget is not None:
                residence.policy = replace(residence.policy, budget=options.budget)
            residence.extend(components)
        undo.pop_all()


def _offload_module(options: Options, model: nn.Module, checkpoint: Path | None) -> Handle:
    device, budget, total_budget = options.device, options.budget, options.total_budget
    tracer = open_tracer(options.trace)
    check_supported(model)
    with plain_tensors():
        weights = find_weights(model)
        storages = find_storages(weights)
    for storage in storages:
        if kind_of(storage.memory) == Kind.FOREIGN_WEIGHT:
            raise ValueError(f'"{storage.name}" is shared with a model that is already offloaded')
    mapped = set(filter(is_mapped, weights))

    watch_exports()
    handle: Handle
    if budget is not None and total_budget is None and _total.total_of(device) is None:
        granule = _host_granule(storages) if device == CPU else runtime_of(str(device)).granule()
        policy = Policy(budget, options.trainable, options.split_above, granule)
        division = policy.divide(model, storages)
        values = find_values(model, weights, checkpoint, options)
        own = BudgetResidence(model, weights, device, policy, options.host, tracer)
        handle, streamed = BudgetHandle(own, tracer), division.streamed
        take_in = partial(own.take_in, weights, values.tensors, division)
    else:
        values = find_values(model, weights, checkpoint, options)
        keeps = options.trainable == "device"
        with _total.changing:
            total = _open_total(device, options.trace)
            # A mapped checkpoint's pages count as free already.
            here = sum(s.size for s in storages if s.memory.device == CPU and s.memory.resizable())
            room, is_explicit = total.limit_for(total_budget, here), total_budget is not None
            check_room(storages, room, total.granule, budget, keeps)
            member = total.join(room, is_explicit, budget, options.host, options.chooses_host)
        shared = TotalResidence(model, weights, total, member, keeps)
        handle, streamed = TotalHandle(shared), storages
        take_in = partial(shared.take_in, weights, values.tensors)
    handle._options = options
    try:
        take_in()
        # Each rank has read the same checkpoint, and a broadcast would copy it to the spill file.
        read = (mapped | values.tensors.keys()) - values.drawn
        loaded = [w for s in streamed for w in s.weights if w in read and not w.is_buffer]
        hide_from_ddp(model, {name: weight.tensor for weight in loaded for name in weight.names})
        values.apply_settings()
        return handle
    except BaseException:
        handle.remove()
        raise


def _open_total(device: torch.device, trace: bool) -> _total.Total:
    _tags.check_no_tags(device)
    total = _total.open_total(device, trace)
    watch_borrowers()
    watch_steps()
    watch_ddp()
    return total


def _host_granule(storages: list[Storage]) -> int:
    """Huge pages are faster, but a small model would be lost in them."""
    model_size = sum(storage.size for storage in storages)
    return min(max(1 << (model_size >> 9).bit_length(), 4 << 10), 2 << 20)
