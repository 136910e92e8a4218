"""Lends the device copies of storages as tensors, and ends each lease once they are all gone.

No Python code runs when such a tensor dies, because a Ctrl-C that arrived there would be lost.
Leases end at the next sweep instead, and one comes before each new lease.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from tidegate._errors import BudgetError
from tidegate._offloader import Lease, Offloader
from tidegate.torch._homes import Home, home_of
from tidegate.torch._memory import borrow, bytes_of
from tidegate.torch._survey import Storage, Unit


@dataclass(eq=False)
class Loan:
    """A lease, and what has been made of it."""

    lease: Lease
    unit: int
    stream: int | None
    #: Those from an earlier call of the model may be out of date.
    call: int
    #: One for each tensor storage over its memory.
    borrowers: list[weakref.ref[object]] = field(default_factory=list)
    #: A storage's number, an empty tensor that shares a borrower's version, and that version.
    watches: list[tuple[int, Tensor, int]] = field(default_factory=list)
    #: Each makes a borrower let go, if it is still there.
    recalls: list[Callable[[], None]] = field(default_factory=list)

    def in_use(self) -> bool:
        return any(borrower() is not None for borrower in self.borrowers)


def describe(
    offloader: Offloader,
    storages: Sequence[Storage],
    units: Sequence[Unit],
    homes: Sequence[Home | None],
) -> None:
    for storage, home in zip(storages, homes, strict=True):
        offloader.add_storage(storage.name, storage.size, home)
    for unit in units:
        writes = [number for number in unit.storages if storages[number].written_back]
        offloader.add_unit(unit.name, unit.storages, writes)


class Streamer:
    """Storages and units go by their places in the lists that it is given. Thread-safe."""

    def __init__(
        self,
        offloader: Offloader,
        device: torch.device,
        storages: Sequence[Storage],
        memory: Sequence[torch.UntypedStorage],
        units: Sequence[Unit],
        check_fits: Callable[[Sequence[int]], None],
    ) -> None:
        """`check_fits` raises if the budget cannot hold these units at once."""
        self.device = device
        #: Each storage's home, or once this is closed, its last place.
        self.memory = list(memory)
        #: Whether gradients have passed since the model was last called.
        self.trained = False
        self._offloader: Offloader | None = offloader
        self._units = [unit.storages for unit in units]
        self._unit_of = {n: place for place, unit in enumerate(units) for n in unit.storages}
        self._written_back = {n for n, storage in enumerate(storages) if storage.written_back}
        self._check_fits = check_fits
        self._lock = threading.RLock()
        self._loans: list[Loan] = []
        self._call = 0
        self._checked_in = [-1] * len(units)
        self._callees: set[int] = set()
        self._changed: set[int] = set()
        self._unflushed: set[int] = set()

        homes = [home_of(bytes_of(storage)) for storage in memory]
        describe(offloader, storages, units, homes)
        self._numbers = {home: number for number, home in enumerate(homes) if home is not None}
        for home, number in self._numbers.items():
            home.take_writes = partial(_take_writes, weakref.ref(self), number)

    @property
    def offloader(self) -> Offloader:
        if self._offloader is None:
            raise RuntimeError("the model is no longer offloaded")
        return self._offloader

    def number_of(self, tensor: Tensor) -> int | None:
        """Of the storage whose home the tensor is in."""
        home = home_of(tensor)
        return None if home is None else self._numbers.get(home)

    def lend(self, number: int, unit: int | None) -> tuple[torch.UntypedStorage, Loan | None]:
        """The storage's device copy, for work on the current stream. `unit` is a preference."""
        with self._lock:
            if self._offloader is None:
                return bytes_of(self.memory[number]).to(self.device).untyped_storage(), None
            if unit is None or number not in self._units[unit]:
                unit = self._unit_of[number]
            loan = self._loan_of(unit)
            memory, borrower = self._borrow(loan, number)
            loan.borrowers.append(weakref.ref(borrower))
            return memory, loan

    def begin_call(self, callee: int) -> None:
        """A pass lasts until a module that was called in it is called again, from outside."""
        with self._lock:
            self._call += 1
            for loan in self._loans:
                for recall in loan.recalls:
                    recall()
            self._sweep()
            if self.trained:
                # All at once, before the weights of the last step are loaded ahead.
                self.offloader.take_writes()
                self._checked_in = [self._call] * len(self._units)
                self.trained = False
            if callee in self._callees:
                self._callees.clear()
                self.offloader.end_pass()
            self._callees.add(callee)

    def settle(self) -> None:
        """Makes every home show what has been changed on the device."""
        with self._lock:
            self._sweep()
            if not self._loans and self._unflushed:
                self.offloader.flush()
                self._unflushed.clear()
            held = {number: loan for loan in self._loans for number in self._units[loan.unit]}
            for number in self._unflushed | self._changed:
                if number in held:
                    self._copy_home(held[number], number)
                else:
                    self.offloader.flush(number)
            self._unflushed.clear()

    def take_writes(self, numbers: Sequence[int] | None = None) -> None:
        with self._lock:
            self._sweep()
            self.offloader.take_writes(numbers)

    def park(self) -> None:
        with self._lock:
            self.begin_call(0)
            self._callees.discard(0)
            self.settle()
            if self._loans:
                raise RuntimeError(
                    "a tensor from the last pass is a view of a weight's device copy. Delete or "
                    "clone it first"
                )
            self.offloader.take_writes()
            self.offloader.park()

    def close(self) -> None:
        """The device's memory goes back when the last tensor that is in it has died."""
        with self._lock:
            self.settle()
            for home in self._numbers:
                home.take_writes = None
            self._offloader, self._loans, self._numbers = None, [], {}

    def _loan_of(self, unit: int) -> Loan:
        is_cuda = self.device.type == "cuda"
        stream = torch.cuda.current_stream(self.device).cuda_stream if is_cuda else None
        for loan in self._loans:
            if (loan.unit, loan.stream, loan.call) == (unit, stream, self._call):
                return loan
        self._sweep()
        if self._checked_in[unit] != self._call:
            self.offloader.take_writes(self._units[unit])
            self._checked_in[unit] = self._call
        self._unflushed.update(self._written_back.intersection(self._units[unit]))
        try:
            self._loans.append(Loan(Lease(self.offloader, unit, stream), unit, stream, self._call))
        except BudgetError:
            self._check_fits([*(loan.unit for loan in self._loans), unit])
            raise
        return self._loans[-1]

    def _borrow(self, loan: Loan, number: int) -> tuple[torch.UntypedStorage, object]:
        size = self.memory[number].nbytes()
        return borrow(loan.lease.address(number), size, self.device, loan.lease)

    def _copy_home(self, loan: Loan, number: int) -> None:
        with torch.inference_mode():
            bytes_of(self.memory[number]).copy_(bytes_of(self._borrow(loan, number)[0]))
        self._changed.discard(number)

    def _sweep(self) -> None:
        """Each step may be repeated, so Ctrl-C may come anywhere."""
        for loan in list(self._loans):
            for place, (number, watch, version) in enumerate(loan.watches):
                if watch._version != version:
                    self._changed.add(number)
                    loan.watches[place] = number, watch, watch._version
            if loan.in_use():
                continue
            changed = self._changed.intersection(self._units[loan.unit])
            for number in changed:
                self._copy_home(loan, number)
            # No later lookup may find it, even if it stays in the list.
            loan.call = -1
            loan.lease.close()
            self._loans.remove(loan)
            if changed:
                self.offloader.take_writes(list(changed))

    def watches_writes(self, number: int) -> bool:
        """The others go home anyway."""
        return number not in self._written_back


def _take_writes(streamer: weakref.ref[Streamer], number: int) -> None:
    if (alive := streamer()) is not None:
        alive.take_writes([number])
