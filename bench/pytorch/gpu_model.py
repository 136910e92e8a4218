"""Trains a Llama on cuda:0 and generates with it, on Tidegate's pool and on PyTorch's allocator.

Each turn starts with an empty cache, so the times include the allocator's growth. It fails unless
the losses agree. It needs the tidegate package, transformers, and 10 GiB of device memory.
"""

import contextlib
import gc
import math
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

import contest


class Size(NamedTuple):
    width: int
    layers: int
    steps: int
    rows: int
    longest: int
    new_tokens: int


FULL = Size(width=1024, layers=8, steps=16, rows=8, longest=1024, new_tokens=64)
TINY = Size(width=64, layers=2, steps=2, rows=2, longest=16, new_tokens=2)


def empty_cache() -> None:
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def measured(work: str, figures: dict[str, float]) -> Iterator[None]:
    import torch

    empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    yield
    torch.cuda.synchronize()
    figures[f"{work}, ms"] = (time.perf_counter() - start) * 1e3
    figures[f"{work}, peak reserved MiB"] = torch.cuda.max_memory_reserved() / contest.MIB
    figures[f"{work}, peak allocated MiB"] = torch.cuda.max_memory_allocated() / contest.MIB


def turn(size: Size) -> tuple[dict[str, float], list[float]]:
    import llama
    import torch

    figures: dict[str, float] = {}
    model = llama.new_model(size.width, size.layers, "cuda").to(torch.bfloat16)
    with measured("Training", figures):
        losses = llama.train(model, size.steps, size.rows, size.longest)
    with measured("Generating", figures):
        llama.generate(model, size.rows, size.longest // 4, size.new_tokens)
    # The next allocator's turn needs the memory.
    del model
    empty_cache()
    return figures, losses


def warm_up() -> str:
    """Imports the model's code and starts CUDA, and returns what they run on."""
    import torch

    turn(TINY)
    contest.check_pool_was_used()
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def main() -> None:
    parser = contest.new_parser(__doc__, rounds=3)
    parser.add_argument("--tiny", action="store_true", help="a form that ./dev emulate can run")
    arguments = parser.parse_args()
    size = TINY if arguments.tiny else FULL
    report = contest.Report(contest.ON_GPU)
    expected: list[float] = []
    with contextlib.ExitStack() as stack:
        processes = {a.name: stack.enter_context(contest.start(a)) for a in contest.ON_GPU}
        for warming in [process.submit(warm_up) for process in processes.values()]:
            where = warming.result()
        # Round 0 loads the kernels for these shapes, and is left out.
        for round_number in range(arguments.rounds + 1):
            for allocator in contest.in_turn(contest.ON_GPU, round_number):
                figures, losses = processes[allocator.name].submit(turn, size).result()
                expected = expected or losses
                # Attention's backward pass adds in no fixed order, so no two runs have equal bits.
                pairs = zip(losses, expected, strict=True)
                if not all(math.isclose(*pair, rel_tol=2e-3) for pair in pairs):
                    sys.exit(f"The losses on {allocator.name} are {losses}, but were {expected}.")
                if round_number > 0:
                    report.add(allocator, figures)
    report.publish(f"A Llama in bf16, {size}, {where}: {arguments.rounds} turns", arguments.json)


if __name__ == "__main__":
    main()
