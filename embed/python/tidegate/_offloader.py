"""The C interface's offloader, which knows bytes and no framework."""

import ctypes
from collections.abc import Sequence
from ctypes import c_size_t, c_uint32, c_uint64
from typing import NamedTuple

from tidegate import _abi, _c
from tidegate._abi import TG_READ
from tidegate._c import Pointer, api
from tidegate._runtime import Runtime


class Verdict(NamedTuple):
    """By default, that of a model with no offloader. The names are those of `--json`."""

    verdict: str = "Everything stays on the device, so compute never waits for transfers."
    wait_share: float | None = 0.0
    first_pass_wait_seconds: float = 0.0
    suggested_budget_bytes: int | None = None


def _numbers(values: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(values))(*values)


def smallest_budget(
    sizes: Sequence[int],
    units: Sequence[Sequence[int]],
    uses: Sequence[tuple[int, int]],
    granule: int,
) -> int:
    """Asks the planner, which needs no runtime.

    Each unit is the numbers of its storages. Each use is a unit, and for how many steps its lease
    stays open.
    """
    reads = [_numbers(unit) for unit in units]
    arrays = {
        "sizes": (c_uint64 * len(sizes))(*sizes),
        "units": (_abi.tg_plan_unit * len(units))(
            *(_abi.tg_plan_unit(reads=array, read_count=len(array)) for array in reads)
        ),
        "order": _numbers([unit for unit, _ in uses]),
        "steps": (c_size_t * len(uses))(*(steps for _, steps in uses)),
    }
    request = _abi.tg_plan_request(
        **arrays,
        storage_count=len(sizes),
        unit_count=len(units),
        order_count=len(uses),
        granule=granule,
    )
    plan = _abi.tg_plan()
    api.tg_make_plan(ctypes.byref(request), ctypes.byref(plan), None, 0)
    return int(plan.smallest_budget)


class Lease(_c.Handle):
    """Keeps a unit on the device, for work on a stream or, with none, on the host."""

    def __init__(self, offloader: "Offloader", unit: int, stream: int | None) -> None:
        if stream is None:
            super().__init__("lease", offloader, unit, TG_READ, needs=offloader, how="open_on_host")
        else:
            super().__init__("lease", offloader, unit, stream, TG_READ, needs=offloader)

    def address(self, storage: int) -> int:
        address = Pointer()
        api.tg_lease_address(self, storage, ctypes.byref(address))
        return address.value or 0


class Offloader(_c.Handle):
    """Storages and units are numbered from 0, in the order in which they are added."""

    def __init__(
        self, runtime: Runtime, budget: int, granule: int, homes: _c.Handle, cache: int
    ) -> None:
        """It has a pool of its own, which grows by `granule` up to `budget`.

        Up to `cache` bytes of pinned memory stage and keep what comes from files, as far as the
        limit of `homes` allows. Both kinds of memory go back to the system when it is closed.
        """
        options = _abi.tg_offload_options(
            budget=budget,
            granule=granule,
            pinned_limit=cache,
            cache_files=cache > 0,
            homes=homes._as_parameter_,
            # Leases end at a sweep, which no other thread can make while this one waits.
            lease_timeout=-1,
        )
        super().__init__("offloader", runtime, ctypes.byref(options), needs=runtime)
        self._storages = 0

    def add_storage(self, name: str, size: int, home: _c.Handle | None) -> None:
        info = _abi.tg_storage_info(
            name=_c.text(name), size=size, home=home and home._as_parameter_
        )
        api.tg_offloader_add_storage(self, ctypes.byref(info), ctypes.byref(c_uint32()))
        self._storages += 1

    def add_unit(self, name: str, reads: Sequence[int], writes: Sequence[int]) -> None:
        lists = (_numbers(reads), len(reads), _numbers(writes), len(writes))
        api.tg_offloader_add_unit(self, _c.text(name), *lists, ctypes.byref(c_uint32()))

    def end_pass(self) -> None:
        api.tg_offloader_end_pass(self)

    def plan(self) -> tuple[_abi.tg_plan, list[bool]]:
        """Also says of each storage whether it is resident."""
        plan, resident = _abi.tg_plan(), (ctypes.c_bool * self._storages)()
        api.tg_offloader_plan(self, ctypes.byref(plan), resident, self._storages)
        return plan, list(resident)

    def take_writes(self, storages: Sequence[int] | None = None) -> bool:
        """Whether any of them, or of all, had been written through its home."""
        given, written = None if storages is None else _numbers(storages), c_size_t()
        api.tg_offloader_take_writes(self, given, len(storages or ()), ctypes.byref(written))
        return written.value > 0

    def flush(self, storage: int | None = None) -> None:
        if storage is None:
            api.tg_offloader_flush(self)
        else:
            api.tg_offloader_flush_storage(self, storage)

    def park(self) -> None:
        api.tg_offloader_park(self)

    def stats(self) -> _abi.tg_offload_stats:
        stats = _abi.tg_offload_stats()
        api.tg_offloader_stats(self, ctypes.byref(stats))
        return stats

    def verdict(self, others: int) -> Verdict:
        """`others` is the part of the user's budget that the offloader does not get."""
        made = _abi.tg_verdict()
        api.tg_offloader_verdict(self, others, ctypes.byref(made))
        share = made.wait_share if made.wait_share >= 0 else None
        return Verdict(made.text.decode(), share, made.first_pass_wait_seconds, made.budget or None)
