"""An offloaded model, from the moment that its weights are in place until they are put back."""

import math
from itertools import chain
from types import TracebackType
from typing import Any

import torch

from tidegate import _abi, _c
from tidegate._offloader import Verdict
from tidegate._tracer import Traced
from tidegate.torch._budget import Division
from tidegate.torch._calls import Calls
from tidegate.torch._conversion import Conversions
from tidegate.torch._pager import is_paged, number_of
from tidegate.torch._patches import Patches, show_to_ddp
from tidegate.torch._residence import Residence


def _with_weights_at_home(verdict: Verdict, division: Division) -> Verdict:
    """What an optimizer reads and writes at home takes no lease, so nothing measures it."""
    mib = math.ceil(sum(s.size for s in division.kept + division.streamed) / (1 << 20))
    return verdict._replace(
        verdict=f"{verdict.verdict} That leaves out gradients and the optimizer, which are slower "
        f'while trainable weights live at home. With trainable="auto", a budget of {mib} MiB '
        "keeps everything on the device.",
        suggested_budget_bytes=mib << 20,
    )


class Handle(Traced):
    """What `offload()` returns. The model stays offloaded without it.

    As a context manager it calls `remove()` at the end.
    """

    def __init__(self, residence: Residence, tracer: _c.Handle | None) -> None:
        super().__init__(tracer)
        self._residence = residence
        self._patches = patches = Patches()
        self._calls = calls = Calls(residence)
        conversions = Conversions(residence, calls)
        residence.on_change = lambda: patches.wrap_only(
            chain(calls.wanted_wrappers(), conversions.wanted_wrappers())
        )
        self._last_stats: dict[str, Any] | None = None
        self._removed = False

    def __enter__(self) -> "Handle":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.remove()

    def stats(self) -> dict[str, Any]:
        """Figures since `offload()`. After `remove()` they are the last ones."""
        if self._last_stats is not None:
            return self._last_stats | {"device_bytes": 0}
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

    def verdict(self) -> str:
        """For what share of the time compute waited, and what budget would remove that wait."""
        return str(self.stats()["verdict"])

    def plan(self) -> dict[str, Any]:
        """What stays and what streams. The order of use is a guess until the second pass."""
        residence = self._check_offloaded()
        if not residence.parked:
            residence.refresh()
        division, kept = residence.division, residence.division.kept_bytes
        numbers = [number_of(storage.memory) for storage in division.streamed]
        plan, resident = _abi.tg_plan(), list[bool]()
        if residence.pager is not None and numbers:
            plan, resident = residence.pager.offloader.plan(max(numbers) + 1)
        return {
            "resident_bytes": kept + plan.resident_bytes,
            "streaming_area_bytes": plan.streaming_area,
            "moved_bytes_per_pass": plan.moved_per_pass,
            "prefetch_depth": plan.prefetch_depth,
            "smallest_budget_bytes": kept + plan.smallest_budget,
            "overlap_budget_bytes": kept + plan.overlap_budget,
            "resident_budget_bytes": kept + plan.resident_budget,
            "kept": [storage.name for storage in division.kept],
            "units": [
                {
                    "name": unit.name,
                    "bytes": division.size_of(unit),
                    "resident": all(resident[numbers[n]] for n in unit.storages),
                }
                for unit in division.units
            ],
        }

    def park(self) -> None:
        """Gives the device's memory back, until the model is next called."""
        if self._calls.in_call:
            raise RuntimeError("the model cannot be parked while it is being called")
        self._check_offloaded().park()

    def remove(self) -> None:
        """Leaves the model as it was found, with its current weights. Repeating it does nothing.

        A model that was built on the meta device comes to the CPU. If it would take more than half
        of the free memory, its weights stay mapped from the disk.
        """
        if self._removed:
            return
        if self._residence.pager is not None and self._residence.device.type == "cuda":
            # The verdict leaves out work that is still queued.
            torch.cuda.synchronize(self._residence.device)
        self._last_stats = self.stats()
        self._residence.put_back()
        self._patches.wrap_only(())
        self._calls.forget()
        show_to_ddp(self._residence.model)
        self._removed = True

    def _check_offloaded(self) -> Residence:
        if self._last_stats is not None:
            raise RuntimeError("the model is no longer offloaded: remove() was called")
        return self._residence
