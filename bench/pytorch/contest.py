"""What the benchmarks in this folder share: a process for each allocator, and the report.

PyTorch reads its allocator's settings once, and a preloaded malloc must be there from the start.
So each allocator is measured in a process of its own, and only those processes import torch.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

MIB = 1 << 20
# Every allocator runs with its defaults, whatever the caller's environment says.
_SETTINGS = (
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("GLIBC_TUNABLES", "MALLOC_", "MIMALLOC_", "TCMALLOC_", "THP_MEM_ALLOC_ENABLE"),
)


@dataclass(frozen=True)
class Allocator:
    name: str
    environment: Mapping[str, str] = field(default_factory=dict)
    #: The device on which Tidegate's pool is installed, if any.
    pool_on: str | None = None


ON_GPU = (
    Allocator("Tidegate", pool_on="cuda:0"),
    Allocator("PyTorch"),
    Allocator("PyTorch expandable", {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
)

# In an allocator's process, what install_allocator() returned.
_pools: list[Any] = []


def _install(device: str | None) -> None:
    if device is not None:
        import tidegate.torch

        _pools.extend(tidegate.torch.install_allocator(devices=[device]).values())


def start(allocator: Allocator) -> Executor:
    """Starts a process with the allocator, and returns the way to call functions in it."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS)}
    spawn = multiprocessing.get_context("spawn")
    process = ProcessPoolExecutor(1, spawn, _install, (allocator.pool_on,))
    with mock.patch.dict(os.environ, {**environment, **allocator.environment}, clear=True):
        # The first call starts the process.
        process.submit(int)
    return process


def check_pool_was_used() -> None:
    """Raises, in an allocator's process, if the tensors went past a pool that is installed."""
    if any(pool.stats()["peak_live_bytes"] == 0 for pool in _pools):
        raise RuntimeError("Tidegate's pool is installed, but no tensor was allocated in it")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def new_parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--rounds", type=positive, default=rounds, help="turns for each allocator (%(default)s)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    return parser


def in_turn(allocators: Sequence[Allocator], round_number: int) -> list[Allocator]:
    """The order of one round. It rotates, so that no allocator always goes first."""
    first = round_number % len(allocators)
    return [*allocators[first:], *allocators[:first]]


class Report:
    """Samples by measure and allocator. It gives their medians, and Tidegate's over each peer's."""

    def __init__(self, allocators: Sequence[Allocator]) -> None:
        self._names = [allocator.name for allocator in allocators]
        self._samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, allocator: Allocator, figures: Mapping[str, float]) -> None:
        for measure, figure in figures.items():
            self._samples[measure][allocator.name].append(figure)

    def publish(self, setting: str, json_file: Path | None) -> None:
        print(setting)
        measures = {}
        for measure, samples in self._samples.items():
            medians = {name: statistics.median(samples[name]) for name in self._names}
            ratios = {
                f"Tidegate/{name}": medians["Tidegate"] / median
                for name, median in medians.items()
                if name != "Tidegate" and median > 0
            }
            measures[measure] = medians | ratios
            print(f"\n{measure:32}{'median':>12}{'least':>12}{'most':>12}{'Tidegate over it':>18}")
            for name, median in medians.items():
                figures = median, min(samples[name]), max(samples[name])
                ratio = ratios.get(f"Tidegate/{name}")
                print(
                    f"  {name:30}" + "".join(f"{figure:12.1f}" for figure in figures),
                    "" if ratio is None else f"{ratio:17.3f}",
                )
        if json_file is not None:
            json_file.write_text(json.dumps({"setting": setting, **measures}, indent=2) + "\n")
