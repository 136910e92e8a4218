"""Loads a pipeline's next component ahead.

The planner learns what repeats, which in a pipeline is the loop: that component stays resident.
The components around the loop run once, so the planner does not expect them. They are announced
to it from here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from tidegate.torch._budget_residence import BudgetResidence

# The planner takes a pass for the order once it has come twice in a row, which takes three calls.
_SHORTEST_LOOP = 3


class _Run(NamedTuple):
    """Calls of one component in a row."""

    length: int
    successor: nn.Module


class Turns:
    """Calls from several threads only make its guesses worse."""

    def __init__(self, residence: BudgetResidence) -> None:
        self._residence = residence
        self._current: nn.Module | None = None
        self._length = 0
        #: Each component's last run, by its id.
        self._runs: dict[int, _Run] = {}

    def take(self, component: nn.Module, call: Callable[[], Any]) -> Any:
        if component is not self._current:
            if self._current is not None:
                self._runs[id(self._current)] = _Run(self._length, component)
            self._current, self._length = component, 0
        self._length += 1
        if self._length < _SHORTEST_LOOP:
            self._announce(component)
        result = call()
        # An announcement goes before the planner's own loads, so it waits for the last call's end.
        last = self._runs.get(id(component))
        if last is not None and last.length == self._length:
            self._announce(last.successor)
        return result

    def _announce(self, component: nn.Module) -> None:
        loops = [key for key, run in list(self._runs.items()) if run.length >= _SHORTEST_LOOP]
        pager, division = self._residence.pager, self._residence.division
        if pager is None or not loops or id(component) in loops:
            return
        parts = set(map(id, component.modules()))
        units = [u for u in division.units if id(u.modules[0]) in parts and not u.on_demand]
        pager.prefetch([division.streamed[unit.storages[0]].memory for unit in units])
