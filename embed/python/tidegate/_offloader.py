"""The C interface's offloader, which knows bytes and no framework."""

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64
from typing import NamedTuple

from tidegate import _abi
from tidegate._c import Pointer, api


class Verdict(NamedTuple):
    """By default, that of a model with no offloader. The names are those of `--json`."""

    verdict: str = "Everything stays on the device, so compute never waits for transfers."
    wait_share: float | None = 0.0
    first_pass_wait_seconds: float = 0.0
    suggested_budget_bytes: int | None = None


def _numbers(values: Sequence[int]) -> "ctypes.Array[c_uint32]":
    return (c_uint32 * len(values))(*values)


def smallest_budget(sizes: Sequence[int], units: Sequence[Sequence[int]], granule: int) -> int:
    """Asks the planner, which needs no runtime. Each unit is the numbers of its storages."""
    reads = [_numbers(unit) for unit in units]
    arrays = {
        "sizes": (c_uint64 * len(sizes))(*sizes),
        "units": (_abi.tg_plan_unit * len(units))(
            *(_abi.tg_plan_unit(reads=array, read_count=len(array)) for array in reads)
        ),
    }
    request = _abi.tg_plan_request(
        **arrays, storage_count=len(sizes), unit_count=len(units), granule=granule
    )
    plan = _abi.tg_plan()
    api.tg_make_plan(ctypes.byref(request), ctypes.byref(plan), None, 0)
    return int(plan.smallest_budget)


class Offloader:
    """Reads the plan and the figures of an offloader that `owner` keeps open."""

    def __init__(self, address: int, owner: object) -> None:
        self._as_parameter_ = Pointer(address)
        self._owner = owner

    def plan(self, storages: int) -> tuple[_abi.tg_plan, list[bool]]:
        """Also says of each storage with a number below `storages` whether it is resident."""
        plan, resident = _abi.tg_plan(), (ctypes.c_bool * storages)()
        api.tg_offloader_plan(self, ctypes.byref(plan), resident, storages)
        return plan, list(resident)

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
