"""The arguments that offload() and from_pretrained() share, checked before any work is done."""

import os
from dataclasses import dataclass
from typing import Literal

import torch

from tidegate import _c
from tidegate.torch._host_memory import HostOptions, available_memory, default_host_budget
from tidegate.torch._memory import CPU

Size = int | float | str
Path = str | os.PathLike[str]
Device = torch.device | str | int
Trainable = Literal["auto", "device", "home"]


@dataclass(frozen=True)
class Options:
    device: torch.device
    budget: int | None
    total_budget: int | None
    host: HostOptions
    #: Whether `host` was given, and is not just the default.
    chooses_host: bool
    trainable: str
    split_above: int
    trace: bool

    @property
    def loading_allowance(self) -> int:
        """How much memory the tensors that a loader computes may take."""
        # Under a total they are copied into the pool, so for a moment they exist twice.
        limits = available_memory() // 4, self.budget, self.total_budget and self.total_budget // 2
        return min(limit for limit in limits if limit is not None)


def check_path(argument: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike | None):
        raise TypeError(f"{argument} must be a path, not {path!r}")


def parse_options(
    budget: Size | None,
    total_budget: Size | None,
    device: Device | None,
    host_budget: Size | None,
    spill_dir: Path | None,
    trainable: Trainable,
    split_above: Size | None,
    trace: bool,
) -> Options:
    if trainable not in ("auto", "device", "home"):
        raise ValueError(f'trainable is {trainable!r}, but must be "auto", "device" or "home"')
    check_path("spill_dir", spill_dir)
    if spill_dir is not None and not os.path.isdir(spill_dir):
        raise ValueError(f"spill_dir: {os.fspath(spill_dir)} is not a folder")
    target = _choose_device(device)
    if host_budget is not None:
        host_limit = _c.size("host_budget", host_budget)
    else:
        host_limit = 0 if target == CPU else default_host_budget()
    folder = None if spill_dir is None else os.path.abspath(spill_dir)
    return Options(
        device=target,
        budget=None if budget is None else _c.size("budget", budget),
        total_budget=None if total_budget is None else _c.size("total_budget", total_budget),
        host=HostOptions(host_limit, folder, shared=host_budget is None and target != CPU),
        chooses_host=host_budget is not None or spill_dir is not None,
        trainable=trainable,
        split_above=0 if split_above is None else _c.size("split_above", split_above),
        trace=trace,
    )


def _choose_device(device: Device | None) -> torch.device:
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(
            "cpu" if device == "host" else f"cuda:{device}" if isinstance(device, int) else device
        )
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f'device is "{device}", but must be "auto", "cpu", "cuda" or "cuda:N"')
    if chosen.type == "cpu":
        return CPU
    if (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f'device is "{chosen}", but PyTorch finds {torch.cuda.device_count()} CUDA devices'
        )
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen
