"""What happens around each call of a model that is under a total."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from tidegate.torch._buffers import SMALLEST_MOVABLE, Phase, enter_phase
from tidegate.torch._calls import Calls, may_use_raw_pointers
from tidegate.torch._exposures import Exposures
from tidegate.torch._memory import CPU
from tidegate.torch._patches import Method
from tidegate.torch._steps import note_call
from tidegate.torch._survey import Storage
from tidegate.torch._total import total_of
from tidegate.torch._total_residence import TotalResidence


class TotalCalls(Calls):
    _residence: TotalResidence

    def __init__(self, residence: TotalResidence) -> None:
        super().__init__(residence)
        self._called_in: int | None = None

    def _modules_to_wrap(self) -> tuple[list[nn.Module], dict[int, list[Storage]]]:
        """The modules that a program may call, as generate() calls an encoder."""
        residence = self._residence
        exposed, leaves = defaultdict(list), {}
        for storage in residence.storages if residence.device != CPU else ():
            for owner in {owner for weight in storage.weights for owner in weight.owners}:
                is_raw = not owner._modules and may_use_raw_pointers(owner)
                if is_raw and storage.size >= SMALLEST_MOVABLE:
                    exposed[id(owner)].append(storage)
                    leaves[id(owner)] = owner
        return [*_outer_modules(residence.model), *leaves.values()], dict(exposed)

    def _storages(self) -> Iterable[Storage]:
        return self._residence.storages

    def _is_inherited(self) -> bool:
        return total_of(self._residence.device) is not self._residence.total

    def _call_exposing(
        self, module: nn.Module, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._residence.is_planning or id(module) not in self._exposed:
            return method(*args, **kwargs)
        with Exposures() as exposures:
            exposures.add((), [storage.memory for storage in self._exposed[id(module)]])
            return method(*args, **kwargs)

    def _call_from_outside(self, callee: int, call: Callable[[], Any]) -> Any:
        # Checkpointing calls modules again in the backward pass.
        if torch._C._current_graph_task_id() == -1:
            self._begin()
        outer = enter_phase(Phase.MODEL_CALL)
        try:
            return self._as_call(call)
        finally:
            enter_phase(outer)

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
