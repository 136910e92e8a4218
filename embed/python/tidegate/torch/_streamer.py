"""Lends the device copies of storages as tensors, and ends each lease once they are all gone.

No Python code runs when such a tensor dies, because a Ctrl-C that arrived there would be lost.
Leases end at the next sweep instead, and one comes before each new lease.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import Tensor

from tidegate._errors import BudgetError
from tidegate._offloader import Lease, Offloader
from tidegate.torch._homes import Home, home_of
from tidegate.torch._memory import borrow, bytes_of, redirect
from tidegate.torch._survey import Storage, Unit


@dataclass(eq=False)
class Watch:
    """Notices writes to a device copy, without keeping it alive."""

    number: int
    #: An empty tensor that shares its version counter, and the version that was last seen.
    counter: Tensor
    version: int
    #: To which autograd is to put the writes down.
    weight: Tensor | None


@dataclass(eq=False)
class Loan:
    """A lease, and what has been made of it."""

    #: None if the budget had no room, and the call goes on only to find out how much it needs.
    lease: Lease | None
    unit: int
    stream: int | None
    call: int
    current: bool = True
    #: One for each tensor storage over its memory.
    borrowers: list[weakref.ref[object]] = field(default_factory=list)
    watches: list[Watch] = field(default_factory=list)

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
        check_fits: Callable[[Iterable[Sequence[int]]], None],
    ) -> None:
        """`check_fits` raises if the budget cannot hold each of these groups of units at once."""
        self.device = device
        #: Each storage's home, or once this is closed, its last place.
        self.memory = list(memory)
        #: Whether gradients have passed since the model was last called.
        self.trained = False
        self.ever_trained = False
        self._swept_backward = -1
        self._offloader: Offloader | None = offloader
        self._units = [unit.storages for unit in units]
        self._unit_of = {n: place for place, unit in enumerate(units) for n in unit.storages}
        self._written_back = {n for n, storage in enumerate(storages) if storage.written_back}
        self._check_fits = check_fits
        self._lock = threading.RLock()
        self._loans: list[Loan] = []
        self._call = 0
        # The threads that are in a call, and the first call since there were none.
        self._callers: set[int] = set()
        self._first_call = 0
        self._shortfalls: set[tuple[int, ...]] = set()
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
                return self._copy_of(number), None
            if unit is None or number not in self._units[unit]:
                unit = self._unit_of[number]
            if self._offloader.take_writes([number]):
                # It takes a new lease to load them.
                for loan in self._loans:
                    loan.current &= number not in self._units[loan.unit]
            loan = self._loan_of(unit)
            memory, borrower = self._borrow(loan, number)
            loan.borrowers.append(weakref.ref(borrower))
            return memory, loan

    def begin_call(self, callee: int) -> None:
        """A pass lasts until a module that was called in it is called again, from outside."""
        with self._lock:
            self._call += 1
            if not self._callers:
                self._first_call = self._call
            self._callers.add(threading.get_ident())
            self._sweep()
            if self.trained:
                # All at once, before the weights of the last step are loaded ahead.
                self.offloader.take_writes()
                self.trained = False
            if callee in self._callees:
                self._callees.clear()
                self.offloader.end_pass()
            self._callees.add(callee)

    def end_call(self) -> None:
        """Raises if the call has needed more than the budget."""
        with self._lock:
            self._callers.discard(threading.get_ident())
            shortfalls, self._shortfalls = self._shortfalls, set()
            self.settle()
            if shortfalls:
                self._check_fits(shortfalls)

    def sweep_after_backward(self) -> None:
        """Or its last lease, and with it the pass, would last until the next call."""
        backward = torch._C._current_graph_task_id()
        if backward != self._swept_backward:
            self._swept_backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self._sweep_locked)

    def _sweep_locked(self) -> None:
        with self._lock:
            self._sweep()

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

    def note_writes(self) -> None:
        """Looks for writes to device copies, and counts them in their weights' versions."""
        for watch in [watch for loan in self._loans for watch in loan.watches]:
            if watch.counter._version == watch.version:
                continue
            if watch.number not in self._written_back:
                self._changed.add(watch.number)
            if watch.weight is not None:
                torch.autograd.graph.increment_version(watch.weight)
            watch.version = watch.counter._version

    def take_writes(self, numbers: Sequence[int] | None = None) -> None:
        with self._lock:
            self._sweep()
            self.offloader.take_writes(numbers)

    def park(self) -> None:
        with self._lock:
            if self._callers:
                raise RuntimeError("the model cannot be parked while it is being called")
            self._first_call = self._call = self._call + 1
            self.settle()
            self._recall()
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
            if loan.current and (loan.unit, loan.stream, loan.call) == (unit, stream, self._call):
                return loan
        self._sweep()
        self._unflushed.update(self._written_back.intersection(self._units[unit]))
        self._loans.append(Loan(self._lease(unit, stream), unit, stream, self._call))
        return self._loans[-1]

    def _lease(self, unit: int, stream: int | None) -> Lease | None:
        try:
            return Lease(self.offloader, unit, stream)
        except BudgetError:
            if self._recall():
                return self._lease(unit, stream)
            together = (*(loan.unit for loan in self._loans), unit)
            try:
                self._check_fits([together])
            except BudgetError:
                if threading.get_ident() not in self._callers:
                    raise
                self._shortfalls.add(together)
                return None
            raise

    def _recall(self) -> bool:
        """Ends loans that have outlived their calls, as those in an exception's frames do."""
        left = [loan for loan in self._loans if loan.call < self._first_call]
        replacements = {
            loan.lease.address(number): cache(partial(self._copy_of, number))
            for loan in left
            if loan.lease is not None
            for number in self._units[loan.unit]
        }
        count = len(self._loans)
        if replacements:
            redirect(replacements)
            self._sweep()
        return len(self._loans) < count

    def _copy_of(self, number: int) -> torch.UntypedStorage:
        """Outside the budget. On the CPU it is the home itself."""
        return bytes_of(self.memory[number]).to(self.device).untyped_storage()

    def _borrow(self, loan: Loan, number: int) -> tuple[torch.UntypedStorage, object]:
        size = self.memory[number].nbytes()
        if loan.lease is None:
            copy = self._copy_of(number)
            return borrow(copy.data_ptr(), size, self.device, copy)
        return borrow(loan.lease.address(number), size, self.device, loan.lease)

    def _copy_home(self, loan: Loan, number: int) -> None:
        with torch.inference_mode():
            bytes_of(self.memory[number]).copy_(bytes_of(self._borrow(loan, number)[0]))
        self._changed.discard(number)

    def _sweep(self) -> None:
        """Each step may be repeated, so Ctrl-C may come anywhere."""
        self.note_writes()
        for loan in list(self._loans):
            if loan.in_use():
                continue
            changed = self._changed.intersection(self._units[loan.unit])
            for number in changed:
                self._copy_home(loan, number)
            # No later lookup may find it, even if it stays in the list.
            loan.current = False
            if loan.lease is not None:
                loan.lease.close()
            self._loans.remove(loan)
            if changed:
                self.offloader.take_writes(list(changed))


def _take_writes(streamer: weakref.ref[Streamer], number: int) -> None:
    if (alive := streamer()) is not None:
        alive.take_writes([number])
