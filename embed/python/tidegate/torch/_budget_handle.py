"""The handle of a model that has a budget for its weights, and no total."""

import math
from typing import Any

from tidegate import _abi, _c
from tidegate._offloader import Verdict
from tidegate.torch._budget import Division
from tidegate.torch._budget_calls import BudgetCalls
from tidegate.torch._budget_residence import BudgetResidence
from tidegate.torch._handle import Handle
from tidegate.torch._pager import is_paged, number_of


def _with_weights_at_home(verdict: Verdict, division: Division) -> Verdict:
    """What an optimizer reads and writes at home takes no lease, so nothing measures it."""
    mib = math.ceil(sum(s.size for s in division.kept + division.streamed) / (1 << 20))
    return verdict._replace(
        verdict=f"{verdict.verdict} That leaves out gradients and the optimizer, which are slower "
        f'while trainable weights live at home. With trainable="auto", a budget of {mib} MiB '
        "keeps everything on the device.",
        suggested_budget_bytes=mib << 20,
    )


class BudgetHandle(Handle):
    _residence: BudgetResidence

    def __init__(self, residence: BudgetResidence, tracer: _c.Handle | None) -> None:
        super().__init__(residence, BudgetCalls(residence), tracer)

    def _stats(self) -> dict[str, Any]:
        residence, pager = self._residence, self._residence.pager
        division = residence.division
        moved, verdict, (in_memory, spilled) = _abi.tg_offload_stats(), Verdict(), (0, 0)
        if pager is not None:
            moved, (in_memory, spilled) = pager.offloader.stats(), pager.host_usage()
        if pager is not None and division.streamed:
            verdict = pager.offloader.verdict(division.kept_bytes)
            if residence.gradients.has_run:
                verdict = _with_weights_at_home(verdict, division)
        kept = sum(s.size for s in division.kept if not (residence.parked and is_paged(s.memory)))
        return {
            "budget_bytes": residence.policy.budget,
            "device_bytes": moved.reserved + kept,
            "peak_device_bytes": residence.peak_bytes(),
            "host_bytes": in_memory,
            "spilled_bytes": spilled,
            "loaded_bytes": moved.loaded,
            "stored_bytes": moved.stored,
            "misses": moved.misses,
            "waited_seconds": moved.waited_seconds,
            **verdict._asdict(),
        }

    def _plan(self) -> dict[str, Any]:
        residence = self._residence
        division, kept = residence.division, residence.division.kept_bytes
        numbers = [number_of(storage.memory) for storage in division.streamed]
        plan, resident = _abi.tg_plan(), list[bool]()
        if residence.pager is not None and numbers:
            plan, resident = residence.pager.offloader.plan(max(numbers) + 1)
        # The planner has not heard of a table that is only looked up.
        tables = sum(s.size for s in division.in_pieces if division.pieces[s].is_table)
        return {
            "resident_bytes": kept + plan.resident_bytes,
            "streaming_area_bytes": plan.streaming_area,
            "moved_bytes_per_pass": plan.moved_per_pass,
            "prefetch_depth": plan.prefetch_depth,
            "smallest_budget_bytes": max(kept + plan.smallest_budget, division.smallest_budget),
            "overlap_budget_bytes": max(kept + plan.overlap_budget, division.smallest_budget),
            "resident_budget_bytes": kept + plan.resident_budget + tables,
            "kept": [storage.name for storage in division.kept],
            "on_demand": [storage.name for storage in division.in_pieces]
            + [unit.name for unit in division.units if unit.on_demand],
            "units": [
                {
                    "name": unit.name,
                    "bytes": division.size_of(unit),
                    "resident": all(resident[numbers[n]] for n in unit.storages),
                }
                for unit in division.units
            ],
        }
