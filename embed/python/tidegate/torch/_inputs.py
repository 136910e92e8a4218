"""Moves a call's inputs to the GPU, where the model would otherwise fail."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree


def _leaves(inputs: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(inputs, lambda node: isinstance(node, PackedSequence))


def _to_device(device: torch.device, inputs: Any, spare: Callable[[Any], bool]) -> Any:
    """Containers stay the same objects unless something in the inputs has to move."""
    leaves, shape = _leaves(inputs)
    movable = (Tensor, PackedSequence)
    moved = [x.to(device) if isinstance(x, movable) and not spare(x) else x for x in leaves]  # type: ignore[arg-type]
    if all(new is old for new, old in zip(moved, leaves, strict=True)):
        return inputs
    return pytree.tree_unflatten(moved, shape)


def _may_be_lengths(value: Any) -> bool:
    """PyTorch wants lengths and split points on the CPU. Labels look the same, and must move."""
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.dim() == 1
        and value.dtype in (torch.int64, torch.int32)
    )


def _works_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


class _MoveOnFailure(TorchFunctionMode):
    """Tries a function again, with all of its operands on the device, if it fails on a mixture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except RuntimeError:
            devices = {x.device for x in _leaves((args, kwargs))[0] if isinstance(x, Tensor)}
            # A write to a copy would be lost.
            target = args[0] if args and _works_in_place(getattr(func, "__name__", "")) else None
            target = (kwargs or {}).get("out", target)
            if len(devices) < 2 or getattr(target, "device", self._device) != self._device:
                raise
        args, kwargs = _to_device(self._device, (args, kwargs or {}), lambda _: False)
        return func(*args, **(kwargs or {}))


def call_on(
    device: torch.device, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if device.type == "cpu":
        return method(*args, **kwargs)
    args, kwargs = _to_device(device, (args, kwargs), _may_be_lengths)
    if not any(map(_may_be_lengths, _leaves((args, kwargs))[0])):
        return method(*args, **kwargs)
    with _MoveOnFailure(device):
        return method(*args, **kwargs)
