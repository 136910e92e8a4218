"""Follows the steps of training for the totals: gradients, optimizers, and where a step ends."""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from traceback import walk_stack
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tidegate.torch._buffers import Kind, Phase, classify, enter_phase
from tidegate.torch._exposures import Exposures
from tidegate.torch._frames import never_compiled
from tidegate.torch._gradients import GradientHook
from tidegate.torch._host_memory import page_out_if_mapped
from tidegate.torch._memory import bytes_of
from tidegate.torch._pager import is_paged, swap_memory
from tidegate.torch._raw_pointers import is_exported, storage_of
from tidegate.torch._total import Total, totals


def adopt(tensor: object, kind: Kind) -> None:
    """Says what a tensor is. One from before the total moves into the pool."""
    storage = storage_of(tensor)
    if storage is None or classify(storage, kind) or is_paged(storage):
        return
    # An array holds the storage too, beside the tensor and this function.
    has_array = is_exported(storage) and torch._C._storage_Use_Count(storage._cdata) > 2
    if has_array or (storage.device.type == "cpu" and storage.is_shared()):
        return
    copy = bytes_of(storage).clone().untyped_storage()
    page_out_if_mapped(bytes_of(storage))
    with Exposures() as exposures:
        exposures.add([copy])
        swap_memory(storage, copy)
    classify(storage, kind)


def _adopt_state(optimizer: Optimizer) -> None:
    for entry in optimizer.state.values():
        for value in entry.values() if isinstance(entry, dict) else ():
            adopt(value, Kind.OPTIMIZER)


def adopt_optimizers_of(weights: Iterable[Tensor]) -> None:
    """Those that have stepped already. Nothing but the collector knows where they are."""
    trainable = {id(weight) for weight in weights if weight.requires_grad}
    for found in gc.get_objects() if trainable else ():
        state = vars(found).get("state", ()) if issubclass(type(found), Optimizer) else ()
        if not trainable.isdisjoint(map(id, state)):
            _adopt_state(found)


@dataclass
class _Step:
    """What has happened since a step last ended."""

    #: Whether a model has been called with autograd recording.
    records: bool = False
    #: A parameter that has got its gradient, and its version then.
    trained: tuple[weakref.ref[Tensor], int] | None = None


class _Progress:
    def __init__(self) -> None:
        self.step = _Step()
        self.has_ever_trained = False
        #: The optimizers that have stepped, and the one after which a step is over.
        self.stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.last: weakref.ref[Optimizer] | None = None

    def end_step(self) -> None:
        self.step = _Step()
        self.stepped.clear()
        for total in totals():
            total.end_step()

    def is_over(self) -> bool:
        """For a program that calls a model again, and has no optimizer to say so."""
        if self.step.trained is None:
            return not (self.step.records and self.has_ever_trained)
        parameter, version = self.step.trained[0](), self.step.trained[1]
        return parameter is None or parameter.grad is None or parameter._version != version

    def note_optimizer_step(self, optimizer: Optimizer) -> None:
        """With several optimizers, as a GAN has, a step ends after the one that came last."""
        if optimizer not in self.known or optimizer in self.stepped:
            self.last = weakref.ref(optimizer)
        self.known.add(optimizer)
        self.stepped.add(optimizer)
        if self.last is None or self.last() in (optimizer, None):
            self.end_step()


_progress = _Progress()


def note_call(total: Total, last_called_in: int | None) -> int:
    """Takes and returns the number of the step in which a model has been called."""
    leave_failed_step()
    if last_called_in == total.steps and _progress.is_over():
        _progress.end_step()
    _progress.step.records |= torch.is_grad_enabled()
    return total.steps


class GradientWatch(GradientHook):
    @never_compiled
    def __call__(self, parameter: Tensor) -> None:
        if (storage := storage_of(parameter.grad)) is not None:
            classify(storage, Kind.GRADIENTS)
        if _progress.step.trained is None:
            _progress.step.trained = weakref.ref(parameter), parameter._version
            _progress.has_ever_trained = True


@dataclass
class _Watched:
    #: The id of the optimizer's `state` when its tensors were last adopted. Loading replaces it.
    adopted: int | None = None
    #: How many parameters had a state before a step that has not ended.
    before_unfinished: int | None = None


_watched: weakref.WeakKeyDictionary[Optimizer, _Watched] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    #: That of the function which runs an optimizer's step and its hooks, while a step is open.
    step_code: CodeType | None = None


_thread = _Thread()


def leave_failed_step() -> None:
    """No hook runs when an optimizer's step raises, so the thread would seem to be in it still."""
    code = _thread.step_code
    if code is not None and all(
        frame.f_code is not code for frame, _ in walk_stack(sys._getframe())
    ):
        _thread.step_code = None
        enter_phase(Phase.OUTSIDE)


def _drop_half_made_state(state: dict[Any, Any], known: int) -> None:
    """An error can come between the tensors of a parameter's first state. PyTorch's optimizers then
    take that state for a whole one, and fail in every later step."""
    entries = [(key, entry) for key, entry in state.items() if isinstance(entry, dict)]
    for key, entry in entries[known:][-1:]:
        has_fewer = any(entry.keys() < other.keys() for _, other in entries)
        if has_fewer or ("step" in entry and float(entry["step"]) == 0):
            del state[key]


@never_compiled
def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not any(totals()):
        return
    watched = _watched.setdefault(optimizer, _Watched())
    state = optimizer.state
    if watched.before_unfinished is not None and watched.adopted == id(state):
        _drop_half_made_state(state, watched.before_unfinished)
    if watched.adopted != id(state):
        _adopt_state(optimizer)
    watched.adopted, watched.before_unfinished = id(state), len(state)
    _thread.step_code = sys._getframe(1).f_code
    enter_phase(Phase.OPTIMIZER_STEP)


@never_compiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and optimizer in _watched:
        _thread.step_code = None
        enter_phase(Phase.OUTSIDE)
        _watched[optimizer].before_unfinished = None
        _progress.note_optimizer_step(optimizer)


@functools.cache
def watch_steps() -> None:
    """For the rest of the process."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
