"""What happens around each call of a model that is under a total."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import UntypedStorage, nn
from torch.compiler import is_compiling

from tidegate.torch._buffers import SMALLEST_MOVABLE, Phase, enter_phase
from tidegate.torch._calls import may_use_raw_pointers, uncompiled
from tidegate.torch._exposures import Exposures
from tidegate.torch._inputs import call_on
from tidegate.torch._memory import CPU
from tidegate.torch._patches import Around, Method
from tidegate.torch._steps import note_call
from tidegate.torch._survey import entry_points
from tidegate.torch._total import total_of
from tidegate.torch._total_residence import TotalResidence


class _Thread(threading.local):
    in_call = False


class TotalCalls:
    def __init__(self, residence: TotalResidence) -> None:
        self._residence = residence
        self._thread = _Thread()
        self._called_in: int | None = None
        #: On a GPU, by the id of each leaf module that may use raw pointers, its weights.
        self._exposed: dict[int, list[UntypedStorage]] = {}
        #: Called at the end of each call from outside.
        self.on_end: Callable[[], None] = lambda: None

    @property
    def in_call(self) -> bool:
        """Whether the calling thread is."""
        return self._thread.in_call

    def wanted_wrappers(self) -> Iterator[tuple[nn.Module, str, Around]]:
        """Those of the modules that a program may call, as generate() calls an encoder."""
        residence = self._residence
        exposed, leaves = defaultdict(list), {}
        for storage in residence.storages if residence.device != CPU else ():
            for owner in {owner for weight in storage.weights for owner in weight.owners}:
                is_raw = not owner._modules and may_use_raw_pointers(owner)
                if is_raw and storage.size >= SMALLEST_MOVABLE:
                    exposed[id(owner)].append(storage.memory)
                    leaves[id(owner)] = owner
        self._exposed = dict(exposed)
        modules = [*_outer_modules(residence.model), *leaves.values()]
        return ((module, name, self._call) for module in modules for name in entry_points(module))

    def forget(self) -> None:
        """Lets go of the model's storages."""
        self._exposed = {}

    def _call(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        residence = self._residence
        if is_compiling() and not residence.is_planning:
            return call_on(residence.device, method, args, kwargs)
        if self._thread.in_call and not is_compiling():
            return self._call_exposing(module, method, *args, **kwargs)
        call = partial(self._call_from_outside, module, method, args, kwargs)
        return uncompiled(call) if residence.is_planning else call()

    def _call_exposing(
        self, module: nn.Module, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A C++ kernel that is no operator can then read the module's own weights."""
        if not self._residence.is_planning or id(module) not in self._exposed:
            return method(*args, **kwargs)
        with Exposures() as exposures:
            exposures.add((), self._exposed[id(module)])
            return method(*args, **kwargs)

    def _call_from_outside(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        residence, exposing = self._residence, partial(self._call_exposing, module)
        # A forked child has no total, and checkpointing calls modules again.
        if total_of(residence.device) is not residence.total or self._thread.in_call:
            return exposing(method, *args, **kwargs)
        if torch._C._current_graph_task_id() == -1:
            uncompiled(self._begin)
        outer = enter_phase(Phase.MODEL_CALL)
        try:
            self._thread.in_call = True
            return call_on(residence.device, method, args, kwargs, exposing)
        finally:
            self._thread.in_call = False
            enter_phase(outer)
            self.on_end()

    def _begin(self) -> None:
        residence = self._residence
        residence.refresh()
        residence.total.begin_call()
        residence.is_planning = residence.total.is_planning
        self._called_in = note_call(residence.total, self._called_in)


def _outer_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and the parts of it that are not inside a list of layers."""
    yield model
    if not isinstance(model, nn.ModuleList | nn.Sequential):
        for child in model.children():
            yield from _outer_modules(child) if child._modules else ()
