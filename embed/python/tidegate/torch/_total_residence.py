"""Puts a model's weights under its device's total, where they move like any other tensor."""

from collections.abc import Mapping

import torch
from torch import Tensor, UntypedStorage, nn

from tidegate._errors import BudgetError
from tidegate.torch._budget import in_words
from tidegate.torch._buffers import SMALLEST_MOVABLE, Kind
from tidegate.torch._components import Components
from tidegate.torch._exposures import Exposures
from tidegate.torch._fingerprint import Fingerprint
from tidegate.torch._host_memory import page_out_if_mapped, release_freed_memory
from tidegate.torch._memory import CPU
from tidegate.torch._placement import Sources, keeps_former_memory, move, repoint
from tidegate.torch._residence import Residence, plain_tensors
from tidegate.torch._steps import GradientWatch, adopt, adopt_optimizers_of
from tidegate.torch._survey import Storage, Weight, find_storages, find_weights
from tidegate.torch._total import Member, Total, changing


def check_room(
    storages: list[Storage], limit: int, granule: int, budget: int | None, keeps_trainable: bool
) -> None:
    """Raises if it is plain from the weights alone that either number is too small."""
    moves = [s.size >= SMALLEST_MOVABLE and not (keeps_trainable and s.trainable) for s in storages]
    staying = sum(s.size for s, can in zip(storages, moves, strict=True) if not can)
    moving = [s for s, can in zip(storages, moves, strict=True) if can]
    largest = max(moving, key=lambda storage: storage.size, default=None)
    needed = staying + (largest.size if largest else 0)
    cause = "the weights that stay on the device take"
    if largest is not None:
        cause = f'"{largest.name}", with the weights that stay on the device, takes'
    if budget is not None and needed > budget:
        error = BudgetError(
            f"budget {in_words(budget)} is too small: {cause} {in_words(needed)}. The smallest "
            f"budget that can work is {needed} bytes. Raise the budget."
        )
        error.smallest_budget = needed
        raise error
    # The pool grows by granules, and keeps small tensors in granules of their own.
    margin = 3 * granule + -needed % granule
    if needed + margin > limit:
        error = BudgetError(
            f"the total of {in_words(limit)} is too small: {cause} {in_words(needed)}. The "
            f"smallest total that can work is {needed + margin} bytes. Raise total_budget."
        )
        error.smallest_budget = needed + margin
        raise error


class TotalResidence(Residence):
    def __init__(
        self,
        model: nn.Module,
        weights: list[Weight],
        total: Total,
        member: Member,
        keeps_trainable: bool,
    ) -> None:
        super().__init__(model, weights, total.device)
        self.total = total
        self.member = member
        #: As of the last survey.
        self.storages: list[Storage] = []
        #: As of the last call.
        self.is_planning = False
        self._keeps_trainable = keeps_trainable
        self._gradients = GradientWatch()
        self._uncached = 0

    @property
    def pages(self) -> bool:
        return self.is_planning

    def take_in(self, weights: list[Weight], values: Mapping[Weight, Tensor]) -> None:
        """The first placement. `values` are for weights that do not have their own."""
        if self._bring_quantised(weights, send_home=False):
            self.update()
        else:
            self._place(weights, Sources(values))
        self._finish_taking_in(weights)

    def extend_within(self, components: Components, budget: int | None) -> None:
        """As extend(), with a new budget for their weights if one is given."""
        with self._lock:
            before = self.member.budget
            try:
                self._set_budget(before if budget is None else budget)
                self.extend(components)
            except BaseException:
                self._set_budget(before)
                raise
            with plain_tensors():
                weights = find_weights(components)
            self._finish_taking_in(weights)

    def _set_budget(self, budget: int | None) -> None:
        """A member's budget is fixed, so the next survey gives the weights to a new member."""
        if budget != self.member.budget:
            former, self.member = self.member, self.total.new_member(budget)
            self._fingerprint = None
            former.leave()

    def set_limit(self, model: nn.Module, total_budget: int | None, budget: int | None) -> None:
        """Changes the total, unless the model's weights alone rule either number out."""
        with plain_tensors():
            storages = find_storages(find_weights(model))
        with changing:
            total, limit = self.total, self.total.limit_for(total_budget, 0)
            budget = self.member.budget if budget is None else budget
            check_room(storages, limit, total.granule, budget, self._keeps_trainable)
            total.settle()
            total.set_limit(limit, total.is_explicit or total_budget is not None)
            total.count_older_tensors()
            total.pool.reset_peaks()

    def _finish_taking_in(self, weights: list[Weight]) -> None:
        adopt_optimizers_of(weight.tensor for weight in weights)
        release_freed_memory()
        if self.device != CPU:
            torch.cuda.empty_cache()
        self.total.count_older_tensors()
        self.total.pool.reset_peaks()

    def update(self) -> None:
        with self._lock:
            self._fingerprint = None
            self._place(self._survey(), Sources({}))

    def send_home(self, tensor: Tensor) -> None:
        """It leaves by itself when its room is needed."""

    def park(self) -> None:
        with self._lock:
            if self._is_outdated():
                self.update()
            self.member.park()
            self.is_planning = self.total.is_planning

    def put_back(self) -> None:
        with self._lock:
            with plain_tensors():
                weights = find_weights(self.model)
            self._gradients.remove(weight.tensor for weight in weights)
            self._fingerprint, self.storages = None, []
            self._return_quantised(weights)
            with plain_tensors():
                weights = find_weights(self.model)
                for storage in find_storages(w for w in weights if not w.tensor.is_meta):
                    if storage.memory.device != (origin := self._origin_of(storage.first)):
                        repoint(storage, Sources({}).on_device(storage, origin))
                for weight in weights:
                    self._move_if_empty(weight.tensor, self._origin_of(weight))
            self.member.leave()
            self.total.dissolve()

    def _place(self, weights: list[Weight], sources: Sources) -> None:
        with plain_tensors():
            storages = [
                s for s in find_storages(weights) if sources.replace(s) or self._can_take(s)
            ]
            # All new values are read before any weight loses its old one.
            replaced = {
                s: self._load(s, sources)
                for s in storages
                if sources.replace(s) or (sources.in_file(s) and not s.is_held_elsewhere())
            }
            for storage in storages:
                if storage in replaced:
                    repoint(storage, replaced.pop(storage))
                elif storage.memory.device != self.device:
                    repoint(storage, self._load(storage, sources))
                elif not self._take(storage, storage.memory) and not self._must_stay(storage):
                    self._move_into_the_pool(storage, sources)
                keeps_former_memory(storage)
            for weight in weights:
                self._move_if_empty(weight.tensor, self.device)
                if not weight.is_buffer and not weight.is_part:
                    self._gradients.install(weight.tensor)
                    adopt(weight.tensor.grad, Kind.GRADIENTS)
        self.storages, self.is_planning = storages, self.total.is_planning
        self.on_change()
        self._fingerprint = Fingerprint(self.model)

    def _take(self, storage: Storage, memory: UntypedStorage) -> bool:
        return self.member.take(memory, storage.name, self._keeps_trainable and storage.trainable)

    def _load(self, storage: Storage, sources: Sources) -> UntypedStorage:
        home = sources.in_file(storage)
        if home is not None and storage.size >= SMALLEST_MOVABLE:
            memory = self.total.new_weight(storage.name, home)
        else:
            memory = sources.on_device(storage, self.device)
        self._take(storage, memory)
        return memory

    def _move_into_the_pool(self, storage: Storage, sources: Sources) -> None:
        memory = sources.on_device(storage, self.device)
        page_out_if_mapped(storage.current())
        with Exposures() as exposures:
            exposures.add([memory])
            move(storage, memory)
        self._take(storage, storage.memory)
        self._uncached += storage.size
        if self.device != CPU and self._uncached > self.total.limit // 16:
            # The pool can have the old memory only once PyTorch's cache has let go of it.
            self._uncached = 0
            torch.cuda.empty_cache()
