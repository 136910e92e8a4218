"""Keeps a model's weights within a budget of their own, in a pool of their own."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tidegate import _c
from tidegate.torch._budget import Division, Policy
from tidegate.torch._fingerprint import Fingerprint
from tidegate.torch._gradients import HomeboundGradients, watch_optimizers
from tidegate.torch._host_memory import HostOptions, available_memory, release_freed_memory
from tidegate.torch._mapped_files import extent_of
from tidegate.torch._memory import CPU
from tidegate.torch._pager import Kind, Pager, bring_back, divide_weight, is_paged, kind_of
from tidegate.torch._placement import Sources, home_on_the_cpu, keeps_former_memory, move, repoint
from tidegate.torch._raw_pointers import watch_addresses
from tidegate.torch._residence import Residence, plain_tensors
from tidegate.torch._survey import Storage, Weight, find_storages, find_weights
from tidegate.torch._total import other_pools


class BudgetResidence(Residence):
    def __init__(
        self,
        model: nn.Module,
        weights: list[Weight],
        device: torch.device,
        policy: Policy,
        host: HostOptions,
        tracer: _c.Handle | None,
    ) -> None:
        super().__init__(model, weights, device)
        self.policy = policy
        #: None until something has to live at home.
        self.pager: Pager | None = None
        self.division = Division([], [], [], policy.granule)
        self.gradients = HomeboundGradients()
        self._host = host
        self._tracer = tracer
        #: Storages that are to be looked at again once only the model holds them.
        self._awaited: list[Storage] = []
        #: As they were when the present division began.
        self._peak_bytes = self._peak_of_the_pool = self._weights_lost = 0

    @property
    def pages(self) -> bool:
        return self.parked or bool(self.division.streamed)

    def peak_bytes(self) -> int:
        """The most that the weights have taken of the device."""
        paged = 0
        if self.pager is not None:
            pool = self.pager.offloader.stats()
            # An older peak of the pool was beside other weights, and has been counted with those.
            is_new = pool.peak_reserved > self._peak_of_the_pool
            paged = pool.peak_reserved if is_new else pool.reserved
        if self.parked:
            return max(self._peak_bytes, paged)
        return max(self._peak_bytes, self.division.kept_bytes + paged)

    def take_in(
        self, weights: list[Weight], values: Mapping[Weight, Tensor], division: Division
    ) -> None:
        """The first placement. `values` are for weights that do not have their own."""
        if self._bring_quantised(weights, bool(division.streamed)):
            self.update()
        else:
            self._place(weights, division, Sources(values))
        release_freed_memory()
        if self.device != CPU:
            # The pager has a pool of its own, for which PyTorch's cache may have left no room.
            torch.cuda.empty_cache()

    def _is_outdated(self) -> bool:
        return (
            super()._is_outdated()
            or (self.pager is not None and self.pager.weights_lost() != self._weights_lost)
            or not all(storage.is_held_elsewhere() for storage in self._awaited)
        )

    def update(self) -> None:
        with self._lock:
            self._fingerprint, self._awaited = None, []
            weights = self._survey()
            with plain_tensors():
                storages = [s for s in find_storages(weights) if self._can_take(s, self.pager)]
                paged = {s for s in storages if kind_of(s.memory, self.pager) == Kind.WEIGHT}
            fits = not paged and sum(storage.size for storage in storages) <= self.policy.budget
            if not fits or self.policy.trainable == "home":
                self._awaited = [storage for storage in storages if self._must_stay(storage)]
                storages = [storage for storage in storages if storage not in self._awaited]
            self._place(weights, self.policy.divide(self.model, storages, paged), Sources({}))

    def send_home(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage.nbytes() > 0 and storage.device == self.device and not is_paged(storage):
            self._open_pager().send_home(storage)

    def park(self) -> None:
        with self._lock:
            if not self.parked or self._is_outdated():
                self.update()
                self._peak_bytes, self.parked = self.peak_bytes(), True
                self._send_kept_home()
            if self.pager is not None:
                self.on_change()
                self.pager.park()
            release_freed_memory()
            if self.device != CPU:
                torch.cuda.empty_cache()

    def _send_kept_home(self) -> None:
        """It goes by the last survey's count of each storage's holders, which must be fresh."""
        with plain_tensors():
            for storage in self.division.kept:
                # Moving one that is held elsewhere could leave an exported array dangling.
                if not is_paged(storage.memory) and not storage.is_held_elsewhere():
                    if not storage.is_whole:
                        repoint(storage, Sources({}).on_device(storage, self.device))
                    self._open_pager().send_home(storage.memory)
                for weight in storage.weights:
                    self.gradients.send_home(weight.tensor)

    def put_back(self) -> None:
        with self._lock:
            with plain_tensors():
                weights = find_weights(self.model)
            self.gradients.remove(weight.tensor for weight in weights)
            self.division = Division([], [], [], self.policy.granule)
            self._fingerprint, self._awaited = None, []
            self._return_quantised(weights)
            with plain_tensors():
                weights = find_weights(self.model)
                storages = find_storages(w for w in weights if not w.tensor.is_meta)
                fits = 2 * sum(storage.size for storage in storages) < available_memory()
                for storage in storages:
                    stays_mapped = self._never_in_memory and not fits
                    self._put_storage_back(storage, stays_mapped)
                for weight in weights:
                    self._move_if_empty(weight.tensor, self._origin_of(weight))
            if self.pager is not None:
                self.pager.park()
                self.pager.retire()
                other_pools.pop(self, None)
                self.pager = None

    def _put_storage_back(self, storage: Storage, stays_mapped: bool) -> None:
        kind, origin = kind_of(storage.memory, self.pager), self._origin_of(storage.first)
        if kind == Kind.FOREIGN_WEIGHT:
            return
        if storage.memory.device != origin:
            if stays_mapped and kind != Kind.ORDINARY:
                repoint(storage, home_on_the_cpu(storage.memory))
            else:
                repoint(storage, Sources({}).on_device(storage, origin))
        elif kind != Kind.ORDINARY and not (stays_mapped or self._may_be_exported(storage)):
            bring_back(storage.memory)
        keeps_former_memory(storage)
        self._bring_gradients_back(storage)

    def _bring_gradients_back(self, storage: Storage) -> None:
        for tensor in (weight.tensor for weight in storage.weights):
            if tensor.grad is not None and is_paged(tensor.grad) and not is_paged(tensor):
                tensor.grad = torch.empty_like(tensor.grad).copy_(tensor.grad)

    def _may_be_exported(self, storage: Storage) -> bool:
        """On the CPU an array may point at a paged storage's home, which then has to stay."""
        return self.device == CPU and storage.is_held_elsewhere()

    def _open_pager(self) -> Pager:
        if self.pager is None:
            budget, granule = self.policy.budget, self.policy.granule
            self.pager = Pager(self.device, max(budget, granule), granule, self._host, self._tracer)
            watch_addresses()
            if self.device != CPU:
                watch_optimizers()
        return self.pager

    def _place(self, weights: list[Weight], division: Division, sources: Sources) -> None:
        self._peak_bytes = self.peak_bytes()
        with plain_tensors():
            # Whatever can fail comes before any change to the model.
            at_home = {
                storage: sources.at_home(storage, self._open_pager())
                for storage in division.streamed
                if kind_of(storage.memory, self.pager) != Kind.WEIGHT
            }
            if self.pager is not None:
                streaming = max(self.policy.budget - division.kept_bytes, division.granule)
                self.pager.set_budget(streaming)
                other_pools[self] = self.device, streaming
            on_device = {
                storage: sources.on_device(storage, self.device)
                for storage in division.kept
                if storage.memory.device != self.device
                or sources.replace(storage)
                # Nothing would notice if the file changed under an ordinary tensor.
                or extent_of(storage.memory) is not None
            }
            while at_home:
                move(*at_home.popitem())
            for storage in division.kept:
                if storage in on_device:
                    repoint(storage, on_device.pop(storage))
                elif is_paged(storage.memory) and not self._may_be_exported(storage):
                    bring_back(storage.memory)
                self._bring_gradients_back(storage)
            for weight in weights:
                self._move_if_empty(weight.tensor, self.device)
            self._declare(division)
        self.division, self.parked = division, False
        if self.pager is not None:
            self._peak_of_the_pool = self.pager.offloader.stats().peak_reserved
            self._weights_lost = self.pager.weights_lost()
        self.on_change()
        self._fingerprint = Fingerprint(self.model)

    def _declare(self, division: Division) -> None:
        for unit in division.units:
            self._open_pager().add_unit(
                unit.name, [division.streamed[n].memory for n in unit.storages], unit.on_demand
            )
        for storage, pieces in division.pieces.items():
            if pieces.slice_size or pieces.is_table:
                divide_weight(storage.memory, pieces.slice_size, pieces.routed, pieces.is_table)
        for storage in division.streamed:
            if keeps_former_memory(storage):
                self._awaited.append(storage)
            for weight in storage.weights:
                if not weight.is_buffer and not weight.is_part:
                    self.gradients.install(weight.tensor)
                    self.gradients.send_home(weight.tensor)
