"""Moves a call's inputs to the GPU, where the model would otherwise fail."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tidegate.torch._memory import CPU


def _leaves(inputs: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten(inputs, lambda node: isinstance(node, PackedSequence))


def _move(inputs: Any, device: torch.device, chosen: Callable[[Any], bool]) -> Any:
    """Containers stay the same objects unless something in the inputs has to move."""
    leaves, shape = _leaves(inputs)
    moved = [leaf.to(device) if chosen(leaf) else leaf for leaf in leaves]
    if all(new is old for new, old in zip(moved, leaves, strict=True)):
        return inputs
    return pytree.tree_unflatten(moved, shape)


def _is_movable(value: Any) -> bool:
    return isinstance(value, Tensor | PackedSequence)


def _is_integer_vector(value: Any) -> bool:
    """PyTorch wants lengths and split points on the CPU. Labels and indices look the same."""
    integers = torch.int64, torch.int32
    return isinstance(value, Tensor) and value.dim() == 1 and value.dtype in integers


def _lengths(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int]:
    """The ids of the arguments that are named so. FlashAttention's cu_seqlens belong on the GPU."""
    inner = inspect.unwrap(method, stop=inspect.ismethod)
    if inspect.ismethod(inner) and inner.__func__ is nn.Module._call_impl:
        method = inner.__self__.forward  # type: ignore[attr-defined]
    named = dict(zip(inspect.signature(method).parameters, args, strict=False)) | kwargs
    return {
        id(value)
        for name, value in named.items()
        if "len" in name and not name.startswith("cu_") and _is_integer_vector(value)
    }


def _works_in_place(name: str) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


class _MoveOnFailure(TorchFunctionMode):
    """Tries a function again if it fails with an integer vector on the wrong side."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError):
            # A write to a copy would be lost.
            in_place = args and _works_in_place(getattr(func, "__name__", ""))
            target = kwargs.get("out", args[0] if in_place else None)
            for device, chosen in ((self._device, _is_movable), (CPU, _is_integer_vector)):
                moved = _move((args, kwargs), device, chosen)
                if moved[0] is not args and getattr(target, "device", device) == device:
                    with contextlib.suppress(RuntimeError, TypeError):
                        return func(*moved[0], **moved[1])
            raise


def call_on(
    device: torch.device,
    method: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    through: Callable[..., Any] | None = None,
) -> Any:
    """Calls the method, or with `through` has that call it."""
    call = method if through is None else functools.partial(through, method)
    if device.type == "cpu":
        return call(*args, **kwargs)
    if not any(_is_integer_vector(x) and x.is_cpu for x in _leaves((args, kwargs))[0]):
        args, kwargs = _move((args, kwargs), device, _is_movable)
        return call(*args, **kwargs)
    lengths = _lengths(method, args, kwargs)
    args, kwargs = _move((args, kwargs), device, lambda x: _is_movable(x) and id(x) not in lengths)
    with _MoveOnFailure(device):
        return call(*args, **kwargs)
