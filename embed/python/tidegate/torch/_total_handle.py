"""The handle of a model that is under its device's total."""

from typing import Any

from tidegate.torch._buffers import is_away
from tidegate.torch._handle import Handle
from tidegate.torch._total_calls import TotalCalls
from tidegate.torch._total_report import report
from tidegate.torch._total_residence import TotalResidence


class TotalHandle(Handle):
    _residence: TotalResidence

    def __init__(self, residence: TotalResidence) -> None:
        super().__init__(residence, TotalCalls(residence), residence.total.pool.tracer)

    def _stats(self) -> dict[str, Any]:
        """The first three are about the budget if the model has one, and else about the total."""
        figures, member = report(self._residence.total), self._residence.member
        if member.budget is None:
            budget, now = figures["total_budget_bytes"], figures["total_bytes"]
            peak = figures["peak_total_bytes"]
        else:
            budget, (now, peak) = member.budget, member.weight_bytes()
        return {"budget_bytes": budget, "device_bytes": now, "peak_device_bytes": peak, **figures}

    def _plan(self) -> dict[str, Any]:
        total = self._residence.total
        figures, outside = total.figures(), total.outside_bytes()
        return {
            "smallest_budget_bytes": figures.smallest_total + outside,
            "resident_budget_bytes": figures.resident_total + outside,
            "units": [
                {"name": s.name, "bytes": s.size, "resident": not is_away(s.memory)}
                for s in self._residence.storages
            ],
        }
