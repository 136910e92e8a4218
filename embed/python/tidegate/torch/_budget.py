"""Decides which storages stay on the device, and asks the planner what the others need."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from tidegate._errors import BudgetError
from tidegate._offloader import smallest_budget
from tidegate.torch._partial import Pieces, modules_in_experts, pieces_of
from tidegate.torch._survey import Storage, Unit, find_units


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
    #: For each streamed storage.
    pieces: dict[Storage, Pieces] = field(default_factory=dict)

    @cached_property
    def kept_bytes(self) -> int:
        return sum(storage.size for storage in self.kept)

    @cached_property
    def smallest_budget(self) -> int:
        """For each unit in turn, and each expert of a stack."""
        if not self.streamed:
            return self.kept_bytes
        sizes, units = [s.size for s in self.streamed], [unit.storages for unit in self.units]
        # A model that is only a table needs the least that a pool can have.
        sizes.append(max(self._experts.values(), default=1))
        units.append([len(sizes) - 1])
        return self.kept_bytes + smallest_budget(sizes, units, self.granule)

    @cached_property
    def in_pieces(self) -> list[Storage]:
        """The streamed storages that are in no unit: stacks of experts, and tables."""
        in_units = {number for unit in self.units for number in unit.storages}
        return [storage for n, storage in enumerate(self.streamed) if n not in in_units]

    @cached_property
    def _experts(self) -> dict[str, int]:
        """By the name of each stack, what one of its experts needs."""
        return {s.name: pieces.slice_room for s, pieces in self.pieces.items() if pieces.routed}

    def size_of(self, unit: Unit) -> int:
        return sum(self.streamed[number].size for number in unit.storages)

    def refusal(self, budget: int, at_once: int = 0) -> BudgetError:
        """`at_once` is what the model has turned out to need for several units together."""
        causes, advice = [], "Raise the budget"
        needs = {f'unit "{unit.name}"': self.size_of(unit) for unit in self.units}
        needs |= {f'one expert of "{name}"': size for name, size in self._experts.items()}
        if at_once:
            # Budgets are whole granules.
            whole = [s for s in self.in_pieces if s.size <= at_once < s.size + 2 * self.granule]
            causes.append(
                f'the model uses all of "{whole[0].name}" at once, which needs {in_words(at_once)}'
                if whole
                else f"the model uses several units at once, which need {in_words(at_once)}"
            )
        elif needs:
            largest = max(needs, key=needs.__getitem__)
            causes.append(f"{largest} needs {in_words(needs[largest])}")
        if any(len(unit.modules) > 1 for unit in self.units):
            advice += ", or lower split_above"
        if not self.streamed:
            causes.append(f"the whole model takes {in_words(self.kept_bytes)}")
        elif self.kept:
            causes.append(f"weights that stay on the device take {in_words(self.kept_bytes)}")
            advice += ', or give trainable="home"' if any(s.trainable for s in self.kept) else ""
        smallest = max(self.smallest_budget, self.kept_bytes + at_once)
        error = BudgetError(
            f"budget {in_words(budget)} is too small: {', and '.join(causes)}. The smallest "
            f"budget that works is {in_words(smallest)} ({smallest} bytes). {advice}."
        )
        error.smallest_budget = smallest
        return error


@dataclass(frozen=True)
class Policy:
    """The arguments of offload() that decide a division."""

    budget: int
    trainable: str
    split_above: int
    granule: int

    def divide(
        self, model: nn.Module, storages: Sequence[Storage], paged: Container[Storage] = ()
    ) -> Division:
        """The first way that fits, from the fastest to the smallest. What is `paged` stays so."""
        free = [storage for storage in storages if storage not in paged]
        ways = []
        fits = sum(storage.size for storage in storages) <= self.budget
        if fits and (self.trainable != "home" or not any(s.trainable for s in free)):
            ways.append(free)
        # With "auto", weights that need a gradient stay on the device all together or not at all.
        any_at_home = any(storage.trainable for storage in storages if storage in paged)
        if self.trainable == "device" or (self.trainable == "auto" and not any_at_home):
            ways.append([storage for storage in free if storage.trainable])
        if self.trainable != "device":
            ways.append([])
        too_large = []
        for kept in ways:
            staying = set(kept)
            streamed = [storage for storage in storages if storage not in staying]
            division = self._stream(model, kept, streamed)
            if division.smallest_budget <= self.budget:
                return division
            too_large.append(division)
        if len(free) == len(storages) and self.trainable != "home":
            # A small model can take less as it is than in whole granules.
            too_large.append(Division(free, [], [], self.granule))
        raise min(too_large, key=lambda division: division.smallest_budget).refusal(self.budget)

    def _stream(self, model: nn.Module, kept: list[Storage], streamed: list[Storage]) -> Division:
        if not streamed:
            return Division(kept, [], [], self.granule)
        pieces = {storage: pieces_of(storage, self.split_above) for storage in streamed}
        units = find_units(
            model, streamed, self.split_above, lambda owner, s: pieces[s].is_used_whole_by(owner)
        )
        routed = modules_in_experts(model)
        for unit in units:
            unit.on_demand = unit.modules[0] in routed
        return Division(kept, streamed, units, self.granule, pieces)
