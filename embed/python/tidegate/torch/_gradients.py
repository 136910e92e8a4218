"""Sends home the gradients of weights that live there, and on a GPU their optimizer's state."""

import abc
import functools
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tidegate.torch._frames import never_compiled
from tidegate.torch._host_memory import FreedMemory
from tidegate.torch._memory import Geometry
from tidegate.torch._pager import copy_beside, is_paged, note_optimizer_step


@never_compiled
def _note_step(begins: bool) -> None:
    if not torch.compiler.is_compiling():
        note_optimizer_step(begins)


@functools.cache
def watch_optimizers() -> None:
    """For the rest of the process, tells the pager when the tensors that are made are state."""
    register_optimizer_step_pre_hook(lambda *_: _note_step(True))
    register_optimizer_step_post_hook(lambda *_: _note_step(False))


class GradientHook(abc.ABC):
    """Runs when a gradient has been accumulated.

    It must not refer to the model, because Python's collector cannot see a tensor's hooks.
    """

    @abc.abstractmethod
    def __call__(self, parameter: Tensor) -> None: ...

    def install(self, parameter: Tensor) -> None:
        """Also on a frozen one, since that may change at any time."""
        differentiable = parameter.is_floating_point() or parameter.is_complex()
        hooks = parameter._post_accumulate_grad_hooks or {}
        if not differentiable or parameter.is_inference() or self in hooks.values():
            return
        was_trainable = parameter.requires_grad
        try:
            parameter.requires_grad = True
            parameter.register_post_accumulate_grad_hook(self)
        finally:
            parameter.requires_grad = was_trainable

    def remove(self, parameters: Iterable[Tensor]) -> None:
        for hooks in (parameter._post_accumulate_grad_hooks or {} for parameter in parameters):
            for key in [key for key, hook in hooks.items() if hook is self]:
                del hooks[key]


class HomeboundGradients(GradientHook):
    def __init__(self) -> None:
        self.has_run = False
        self._freed = FreedMemory()

    @never_compiled
    def __call__(self, parameter: Tensor) -> None:
        self.has_run = True
        self.send_home(parameter)

    def send_home(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        # One that is part of a graph, or of a bucket, is needed where it is.
        if gradient is None or gradient.requires_grad or gradient._base is not None:
            return
        if type(gradient) is not Tensor or gradient.layout is not torch.strided:
            return
        is_whole = Geometry.of(gradient).extent == gradient.untyped_storage().nbytes()
        if is_whole and is_paged(parameter) and not is_paged(gradient):
            parameter.grad = copy_beside(parameter, gradient)
        if gradient.is_cpu:
            self._freed.add(gradient.nbytes)
