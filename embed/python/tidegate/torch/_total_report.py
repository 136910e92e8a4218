"""A total's figures by kind, and its verdict."""

import math
from typing import Any

from tidegate import _abi
from tidegate._offloader import Verdict
from tidegate.torch._budget import in_words
from tidegate.torch._buffers import Kind
from tidegate.torch._total import Figures, Total

# Below this share of the time, a wait is not worth acting on.
_NEGLIGIBLE = 0.02
# Checkpointing runs the forward pass again, which is about this much of a step's compute.
_RECOMPUTING = 1 / 3


def _by_kind(figures: Figures) -> dict[str, dict[str, int]]:
    kinds = {
        kind.name.lower(): {
            "bytes": entry.bytes,
            "device_bytes": entry.resident,
            "peak_device_bytes": entry.peak_resident,
            "loaded_bytes": entry.loaded,
            "stored_bytes": entry.stored,
        }
        for kind, entry in zip(Kind, figures.kinds, strict=True)
    }
    for name in "bytes", "device_bytes", "peak_device_bytes":
        kinds["other"][name] += figures.untracked
    return kinds


def judge(
    moved: dict[str, int], usage: _abi.tg_swap_usage, resident_total: int, recomputes: bool
) -> Verdict:
    """`moved` has the bytes of each kind that have been loaded or stored."""
    if not any(moved.values()):
        return Verdict()
    first_wait = usage.first_pass_wait_seconds
    if usage.seconds == 0:
        return Verdict("There is no verdict before the end of the second step.", None, first_wait)
    share, all_moved = usage.waited_seconds / usage.seconds, sum(moved.values())
    largest = sorted((kind for kind in moved if moved[kind]), key=lambda kind: -moved[kind])
    parts = ", ".join(f"{kind} {in_words(moved[kind])}" for kind in largest)
    text = f"Compute waited for transfers {share:.0%} of the time"
    if share < _NEGLIGIBLE:
        return Verdict(f"{text}, which is negligible. Moved so far: {parts}.", share, first_wait)
    mib = math.ceil(resident_total / (1 << 20))
    text += f". Moved so far: {parts}. With a total of {mib} MiB nothing would move."
    saved = share * moved["activations"] / all_moved
    if not recomputes and saved > (1 - share) * _RECOMPUTING:
        text += " Gradient checkpointing would be faster than moving the activations."
    return Verdict(text, share, first_wait, mib << 20)


def report(total: Total) -> dict[str, Any]:
    figures, usage, pool = total.figures(), total.usage(), total.pool.stats()
    kinds, outside = _by_kind(figures), total.outside_bytes()
    moved = {name: kind["loaded_bytes"] + kind["stored_bytes"] for name, kind in kinds.items()}
    verdict = judge(moved, usage, figures.resident_total + outside, bool(figures.recomputes))
    return {
        "total_budget_bytes": total.limit,
        "total_bytes": pool["reserved_bytes"] + outside,
        "peak_total_bytes": pool["peak_reserved_bytes"] + outside,
        "host_bytes": usage.in_memory,
        "spilled_bytes": usage.spilled,
        "loaded_bytes": sum(kind["loaded_bytes"] for kind in kinds.values()),
        "stored_bytes": sum(kind["stored_bytes"] for kind in kinds.values()),
        "misses": figures.misses,
        "waited_seconds": usage.first_pass_wait_seconds + usage.waited_seconds,
        "kinds": kinds,
        **verdict._asdict(),
    }
