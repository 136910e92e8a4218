"""What happens around each call of an offloaded module, and at each lookup of a weight."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from tidegate.torch._autograd import (
    DeviceCopy,
    call_without_saving_weights,
    device_copy,
    in_backward,
)
from tidegate.torch._homes import put_away, send_gradient_home
from tidegate.torch._patches import Patches
from tidegate.torch._streamer import Streamer
from tidegate.torch._survey import Unit, entry_points, own_tensors

_Method = Callable[..., Any]


def to_device(device: torch.device, inputs: Any) -> Any:
    """Containers stay the same objects unless something in the inputs has to move."""
    leaves, shape = pytree.tree_flatten(inputs, lambda node: isinstance(node, PackedSequence))
    movable = (Tensor, PackedSequence)
    moved = [x.to(device) if isinstance(x, movable) else x for x in leaves]  # type: ignore[arg-type]
    if all(new is old for new, old in zip(moved, leaves, strict=True)):
        return inputs
    return pytree.tree_unflatten(moved, shape)


def _weight_of(tensor: Tensor) -> Tensor:
    return tensor.weight if isinstance(tensor, DeviceCopy) else tensor


class _Thread(threading.local):
    in_call = False


class Calls:
    """Hooks a model up to a streamer. Module hooks would not do: an exception skips them."""

    def __init__(self, streamer: Streamer, patches: Patches, before: Callable[[], None]) -> None:
        """`before` runs ahead of each call from outside."""
        self._streamer = streamer
        self._patches = patches
        self._before = before
        self._thread = _Thread()

    def install(self, model: nn.Module, units: list[Unit]) -> None:
        for place, unit in enumerate(units):
            for module in unit.modules:
                self._patches.intercept_tensors(module, partial(self._look_up, place), _weight_of)
                self._patches.wrap(module, "_load_from_state_dict", partial(self._load, module))
        for module in model.modules():
            for method in entry_points(module):
                self._patches.wrap(module, method, partial(self._call, module))

    def _call(
        self, module: nn.Module, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        streamer, outermost = self._streamer, not self._thread.in_call
        try:
            self._thread.in_call = True
            if outermost and not in_backward():
                self._before()
                streamer.begin_call(id(module))
                if streamer.device.type != "cpu":
                    args, kwargs = to_device(streamer.device, (args, kwargs))
            return call_without_saving_weights(streamer.device, partial(method, *args, **kwargs))
        finally:
            self._thread.in_call = not outermost
            if isinstance(module, nn.RNNBase):
                # It keeps a list of the weights that it last looked up.
                module._flat_weights = [*map(module._parameters.get, module._flat_weights_names)]
            if outermost:
                streamer.end_call()

    def _look_up(self, unit: int, tensor: Tensor) -> Tensor:
        # Checkpointing may run again a function that is no module's.
        if not (self._thread.in_call or (in_backward() and torch.is_grad_enabled())):
            return tensor
        number = self._streamer.number_of(tensor)
        if number is None:
            return tensor.to(self._streamer.device)
        if tensor.requires_grad and tensor.is_leaf:
            hooks = tensor._post_accumulate_grad_hooks
            if not hooks or send_gradient_home not in hooks.values():
                hook = tensor.register_post_accumulate_grad_hook(send_gradient_home)
                self._patches.on_undo(hook.remove)
        return device_copy(self._streamer, number, unit, tensor)

    def _load(
        self, module: nn.Module, method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Or load_state_dict() would have the whole model in memory at its end."""
        method(*args, **kwargs)
        for _, tensor, _ in own_tensors(module):
            put_away(tensor)
