"""Asks the planner which budget a model needs, before anything is moved."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tidegate._errors import BudgetError
from tidegate._offloader import smallest_budget
from tidegate.torch._survey import Storage, Unit


def in_words(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} bytes"


@dataclass
class Division:
    """Which storages stay on the device as ordinary tensors, and how the others stream."""

    kept: list[Storage]
    streamed: list[Storage]
    units: list[Unit]
    granule: int

    @property
    def kept_bytes(self) -> int:
        return sum(storage.size for storage in self.kept)

    def smallest_budget(self, together: Sequence[int] = ()) -> int:
        """For each unit in turn, and for these units at once."""
        if not self.streamed:
            return self.kept_bytes
        nested = [(unit, len(together) - place) for place, unit in enumerate(together)]
        return self.kept_bytes + smallest_budget(
            [storage.size for storage in self.streamed],
            [unit.storages for unit in self.units],
            [*nested, *((unit, 1) for unit in range(len(self.units)))],
            self.granule,
        )

    def check(self, budget: int, groups: Iterable[Sequence[int]] = ((),)) -> None:
        """Raises unless each unit fits, and each of these groups of them."""
        together = max(groups, key=lambda group: self._size(*(self.units[u] for u in group)))
        smallest = self.smallest_budget(together)
        if smallest <= budget:
            return
        causes, advice = [], "Raise the budget"
        if self.units:
            units = [self.units[unit] for unit in together] or [max(self.units, key=self._size)]
            names = " and ".join(dict.fromkeys(f'"{unit.name}"' for unit in units))
            size = in_words(self._size(*units))
            causes.append(
                f"units {names} are in use at once, and need {size}"
                if len(units) > 1
                else f"unit {names} needs {size}"
            )
            if any(len(unit.modules) > 1 for unit in units):
                advice += ", or lower split_above"
        if not self.streamed:
            causes.append(f"the whole model takes {in_words(self.kept_bytes)}")
        elif self.kept:
            causes.append(f"weights that stay on the device take {in_words(self.kept_bytes)}")
            advice += ', or give trainable="home"' if any(s.trainable for s in self.kept) else ""
        error = BudgetError(
            f"budget {in_words(budget)} is too small: {', and '.join(causes)}. The smallest "
            f"budget that works is {in_words(smallest)} ({smallest} bytes). {advice}."
        )
        error.smallest_budget = smallest
        raise error from None

    def _size(self, *units: Unit) -> int:
        return sum(self.streamed[n].size for n in {n for unit in units for n in unit.storages})
