"""One limit on all of PyTorch's tensors on a device, which the models there share."""

import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from ctypes import byref, c_int32, c_uint64

import torch
from torch import UntypedStorage

from tidegate import _abi, _c
from tidegate._c import Pointer, api
from tidegate._errors import BudgetError, Error
from tidegate.torch import _allocator, _buffers
from tidegate.torch._budget import in_words
from tidegate.torch._host_memory import HostOptions, available_memory, shared_homes
from tidegate.torch._memory import CPU
from tidegate.torch._native import address_of, call, empty_storage, function


class KindFigures(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint64) for name in ("bytes", "resident", "peak_resident", "loaded", "stored")
    )


class Figures(ctypes.Structure):
    """As in embed/torch/total/total.h."""

    _fields_ = (
        ("kinds", KindFigures * len(_buffers.Kind)),
        ("untracked", c_uint64),
        ("resident_total", c_uint64),
        ("smallest_total", c_uint64),
        ("misses", c_uint64),
        ("recomputes", c_uint64),
    )


class Total:
    """There is one for each device and process. It is in force while it has members."""

    def __init__(self, device: torch.device, trace: bool) -> None:
        self.device = device
        self.pool = _allocator.pool_of("cpu" if device == CPU else device.index, trace)
        #: In bytes, and whether that was given or is what the device had free.
        self.limit, self.is_explicit = 0, False
        #: The pool grows by this much.
        self.granule = 2 << 20 if device == CPU else self.pool.runtime.granule()
        #: How many steps have ended.
        self.steps = 0
        self._as_parameter_ = Pointer()
        self._spaces: dict[HostOptions, _c.Handle] = {}
        self._space: _c.Handle | None = None
        #: Whether tensors from before the total come on top of it.
        self.has_older_tensors = False
        self._looked_in = self._pool_limit = self._budget_before = 0
        index = -1 if device == CPU else device.index
        call("total_open", index, self.pool.supply(), self.pool.runtime, byref(self._as_parameter_))
        _buffers.note_in_use()

    @property
    def has_members(self) -> bool:
        return bool(function("total_members", c_int32)(self))

    @property
    def is_planning(self) -> bool:
        """Whether its tensors have come near enough to the limit that they may have to move."""
        return bool(function("total_is_planning", c_int32)(self))

    def limit_for(self, wanted: int | None, weights_here: int) -> int:
        """What join() would make the limit. `weights_here` are outside the pool so far."""
        allowed = self._allocators_budget()
        if wanted is not None and 0 < allowed < wanted:
            raise ValueError(
                f"total_budget is {in_words(wanted)}, but install_allocator() or the memory "
                f"fraction limits {self.device} to {in_words(allowed)} ({allowed} bytes). Raise "
                "that limit, or give no more than it"
            )
        if wanted is not None or (self.has_members and self.is_explicit):
            return self.limit if wanted is None else wanted
        # The rest is for what is no tensor: the program, and libraries' workspaces.
        if self.device == CPU:
            free = available_memory() + self.pool.stats()["reserved_bytes"] + weights_here
            free -= min(max(free // 16, 128 << 20), free // 2)
        else:
            free = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device)
            free -= min(1 << 30, free // 16)
        return min(free, allowed or free)

    def join(
        self, limit: int, is_explicit: bool, budget: int | None, host: HostOptions, new_host: bool
    ) -> "Member":
        """`new_host` says that the options were given, and are not just the defaults."""
        self.settle()
        is_first = not self.has_members
        if is_first or new_host:
            self._use_space(host)
        member = self.new_member(budget)
        try:
            self.set_limit(limit, is_explicit or (self.is_explicit and not is_first))
        except BaseException:
            member.leave()
            raise
        if is_first:
            self.end_step()
        return member

    def new_member(self, budget: int | None) -> "Member":
        return Member(self, budget, self._allocators_budget())

    def set_limit(self, limit: int, is_explicit: bool) -> None:
        """Takes a result of limit_for()."""
        before = self.limit, self.is_explicit
        try:
            self.limit, self.is_explicit = limit, is_explicit
            self._set_pool_limit(limit)
        except BaseException:
            self.limit, self.is_explicit = before
            raise

    def _allocators_budget(self) -> int:
        """What install_allocator() or the memory fraction has set, or 0."""
        budget = self.pool.budget()
        return self._budget_before if budget == self._pool_limit else budget

    def outside_bytes(self) -> int:
        """What PyTorch holds on the device outside the pool, as far as that can be known."""
        streaming = sum(size for device, size in other_pools.values() if device == self.device)
        if self.device == CPU:
            return streaming
        reserved = torch.cuda.memory_reserved(self.device)
        return streaming + reserved - self.pool.stats()["reserved_bytes"]

    def count_older_tensors(self, warns: bool = False) -> None:
        """Those from before the total cannot move, since anyone may have their addresses.

        They count, unless they would take most of it. That is so while a second model is still
        waiting for its own call of offload().
        """
        if self.device != CPU and self.has_older_tensors:
            torch.cuda.empty_cache()
        outside, in_pool = self.outside_bytes(), self.figures().untracked
        counts = outside + in_pool <= self.limit // 2 or not self.is_explicit
        wanted = max(self.limit - outside, self.granule) if counts else self.limit + in_pool
        if wanted != self._pool_limit:
            self._set_pool_limit(wanted)
        self.has_older_tensors = not counts or self._pool_limit > wanted
        if self.has_older_tensors and warns:
            warnings.warn(
                f"{in_words(outside + in_pool)} of tensors on {self.device} are older than the "
                f"total of {in_words(self.limit)}. They cannot move, and come on top of it. Delete "
                "them, or make them after offload().",
                RuntimeWarning,
                stacklevel=1,
            )

    def _set_pool_limit(self, limit: int) -> None:
        """It never exceeds the allocator's own budget."""
        self._budget_before = allowed = self._allocators_budget()
        limit = min(limit, allowed or limit)
        # Planning costs a little for each operator, and is of no use to a program that fits.
        plan_above = c_uint64(limit // 4 if self.is_explicit else limit // 4 * 3)
        outside = c_uint64(max(self.limit - limit, 0))
        try:
            call("total_set_limit", self, c_uint64(limit), plan_above, outside)
        except BudgetError:
            # What is left in the pool cannot move.
            self.pool.trim()
            limit += self.pool.stats()["reserved_bytes"]
            limit = min(limit, allowed or limit)
            call("total_set_limit", self, c_uint64(limit), plan_above, outside)
        self._pool_limit = limit

    def _use_space(self, host: HostOptions) -> None:
        if self.has_members and host in self._spaces:
            return
        outer = shared_homes(host.limit) if host.shared else None
        arguments = host.limit, _c.text(host.spill_dir)
        homes = (
            _c.Handle("homes", outer, *arguments, how="open_within")
            if outer is not None
            else _c.Handle("homes", *arguments)
        )
        space = _c.Handle("swap", self.pool.runtime, homes)
        space.disown()
        cache_limit = 0 if self.device == CPU else host.limit // 2
        call("total_set_space", self, space, c_uint64(cache_limit))
        self._spaces = {**(self._spaces if self.has_members else {}), host: space}
        self._space = space

    def usage(self) -> _abi.tg_swap_usage:
        """The times are those of the newest space, and the bytes those of all that still exist."""
        usage, in_memory, spilled = _abi.tg_swap_usage(), 0, 0
        for space in self._spaces.values():
            if _c.library.tg_swap_stats(space, byref(usage)) == _abi.TG_OK:
                in_memory, spilled = in_memory + usage.in_memory, spilled + usage.spilled
        api.tg_swap_stats(self._space, byref(usage))
        usage.in_memory, usage.spilled = in_memory, spilled
        return usage

    def figures(self) -> Figures:
        figures = Figures()
        call("total_figures", self, byref(figures))
        return figures

    def begin_call(self) -> None:
        call("total_begin_call", self)
        if self.has_older_tensors and self._looked_in != self.steps:
            self._looked_in = self.steps
            self.count_older_tensors(warns=True)

    def end_step(self) -> None:
        self.steps += 1
        call("total_end_step", self)

    def settle(self) -> None:
        """Makes the optimizer's updates that are still waiting for their weights' next use."""
        call("total_settle", self)

    def dissolve(self) -> None:
        """With no members left, brings all tensors back if they fit, and else keeps a limit."""
        if self.has_members:
            return
        figures = self.figures()
        away = sum(kind.bytes - kind.resident for kind in figures.kinds)
        self.limit, self.is_explicit = self.limit_for(None, 0), False
        if away == 0 or 2 * away < self.limit - self.pool.stats()["reserved_bytes"]:
            call("total_dissolve", self)
        else:
            self._set_pool_limit(self.limit)

    def new_weight(self, name: str, home: _abi.tg_home_info) -> UntypedStorage:
        storage = empty_storage(self.device)
        call("total_new_weight", self, address_of(storage), _c.text(name), byref(home))
        return storage


class Member:
    """One model's place in a total, until it leaves or dies."""

    def __init__(self, total: Total, budget: int | None, budget_after: int) -> None:
        #: The most of its weights that is on the device.
        self.budget = budget
        self._handle: UntypedStorage | None = empty_storage()
        self._as_parameter_ = address_of(self._handle)
        call("total_join", total, self, c_uint64(budget or 0), c_uint64(budget_after))

    def leave(self) -> None:
        """After the last member, the pool has the allocator's own budget again."""
        self._handle = None

    def take(self, storage: UntypedStorage, name: str, kept: bool) -> bool:
        """Makes it one of the model's weights. Returns False if its memory is not from the pool."""
        taken = c_int32()
        call("total_take_weight", self, address_of(storage), _c.text(name), kept, byref(taken))
        return bool(taken.value)

    def weight_bytes(self) -> tuple[int, int]:
        """On the device: now, and at most."""
        now, peak = c_uint64(), c_uint64()
        call("total_weight_bytes", self, byref(now), byref(peak))
        return now.value, peak.value

    def park(self) -> None:
        call("total_park", self)


#: The device and the size of the pool of each model that streams within a budget of its own.
other_pools: weakref.WeakKeyDictionary[object, tuple[torch.device, int]] = (
    weakref.WeakKeyDictionary()
)
_totals: dict[torch.device, Total] = {}
#: Held while a model joins or leaves.
changing = threading.RLock()


def _settle_before_fork() -> None:
    for total in list(_totals.values()):
        total.settle()


def _forget_in_child() -> None:
    global changing
    changing = threading.RLock()
    _totals.clear()


os.register_at_fork(before=_settle_before_fork, after_in_child=_forget_in_child)


def open_total(device: torch.device, trace: bool) -> Total:
    """It installs the allocator if need be."""
    if device not in _totals:
        _totals[device] = Total(device, trace)
    if trace and _totals[device].pool.tracer is None:
        raise Error(
            "trace=True comes too late: the allocator is already installed without it. Give it to "
            "the first call of offload() or install_allocator()"
        )
    return _totals[device]


def total_of(device: torch.device) -> Total | None:
    """None unless one is in force there."""
    total = _totals.get(device)
    return total if total is not None and total.has_members else None


def totals() -> Iterator[Total]:
    return (total for total in list(_totals.values()) if total.has_members)
