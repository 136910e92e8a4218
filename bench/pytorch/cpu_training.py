"""Trains a Llama on the CPU on Tidegate's pool, on glibc's malloc, and on preloaded ones.

Each turn is a new process. The time and the page faults are those of making the model and training
it, and VmHWM is the whole process's. It fails unless every run has the same losses. It needs the
tidegate package and transformers; `./dev bench-pytorch cpu` adds jemalloc, tcmalloc and mimalloc.
"""

import ctypes
import os
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple

import contest

WIDTH, LAYERS, ROWS, LONGEST = 256, 4, 4, 512


class Run(NamedTuple):
    figures: dict[str, float]
    losses: list[float]
    setting: str


def check_malloc(preloaded: bool) -> None:
    """If a library failed to replace malloc, glibc's would run in its name."""
    used, glibc = (
        ctypes.cast(ctypes.CDLL(name).posix_memalign, ctypes.c_void_p).value
        for name in (None, "libc.so.6")
    )
    if (used != glibc) != preloaded:
        raise RuntimeError(
            f"posix_memalign() is {'still' if preloaded else 'not'} glibc's, "
            f"with LD_PRELOAD={os.environ.get('LD_PRELOAD', '')}"
        )


def peak_resident_mib() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def huge_page_policy() -> str:
    """When the kernel gives transparent huge pages, which decides much of the cost of a fault."""
    choices = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    return choices.read_text().partition("[")[2].partition("]")[0] if choices.exists() else "never"


def turn(preloaded: bool, steps: int) -> Run:
    import llama
    import torch

    check_malloc(preloaded)
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    losses = llama.train(llama.new_model(WIDTH, LAYERS, "cpu"), steps, ROWS, LONGEST)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF)
    contest.check_pool_was_used()
    figures = {
        "Wall time, ms": seconds * 1e3,
        "Page faults": after.ru_minflt + after.ru_majflt - before.ru_minflt - before.ru_majflt,
        "VmHWM, MiB": peak_resident_mib(),
    }
    threads = torch.get_num_threads()
    setting = f"PyTorch {torch.__version__}, {threads} threads, huge pages {huge_page_policy()}"
    return Run(figures, losses, setting)


def main() -> None:
    parser = contest.new_parser(__doc__, rounds=5)
    parser.add_argument(
        "--malloc",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "LIBRARY"),
        help="also run with this library preloaded",
    )
    parser.add_argument(
        "--steps", type=contest.positive, default=12, help="in each turn (%(default)s)"
    )
    arguments = parser.parse_args()
    allocators = [contest.Allocator("Tidegate", pool_on="cpu"), contest.Allocator("glibc")]
    allocators += [contest.Allocator(name, {"LD_PRELOAD": file}) for name, file in arguments.malloc]

    report = contest.Report(allocators)
    losses = None
    for round_number in range(arguments.rounds):
        print(f"Round {round_number + 1} of {arguments.rounds}", file=sys.stderr)
        for allocator in contest.in_turn(allocators, round_number):
            preloaded = "LD_PRELOAD" in allocator.environment
            with contest.start(allocator) as process:
                run = process.submit(turn, preloaded, arguments.steps).result()
            losses = losses or run.losses
            if run.losses != losses:
                sys.exit(f"The losses on {allocator.name} are {run.losses}, but were {losses}.")
            report.add(allocator, run.figures)
    report.publish(
        f"Training a Llama for {arguments.steps} steps, {run.setting}: {arguments.rounds} turns, "
        "with equal losses",
        arguments.json,
    )


if __name__ == "__main__":
    main()
