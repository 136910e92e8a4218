"""Times torch.empty() on cuda:0 with its free, from Python, on Tidegate's pool and on PyTorch's.

It needs the tidegate package and a PyTorch for CUDA. `./dev bench-pytorch empty` runs it with no
GPU, over a driver that costs nothing.
"""

import contextlib
import random
import time

import contest

CALLS = 20_000
LIVE_TENSORS = 200
_dice = random.Random(0)
#: For each measure, how many tensors are live, and the float32 elements of those that are made.
WORK = {
    "4 KiB, ns": (1, [1 << 10] * CALLS),
    "64 MiB, ns": (1, [1 << 24] * CALLS),
    "Mixed sizes, 200 live, ns": (
        LIVE_TENSORS,
        [int(2 ** _dice.uniform(6, 22)) for _ in range(CALLS)],
    ),
}


def nanoseconds(live: int, sizes: list[int]) -> float:
    """Each new tensor takes the place of a random one among `live` others, which frees that."""
    import torch

    tensors: list[torch.Tensor | None] = [None] * live
    calls = list(zip(random.Random(1).choices(range(live), k=len(sizes)), sizes, strict=True))
    start = time.perf_counter_ns()
    for place, size in calls:
        tensors[place] = torch.empty(size, device="cuda")
    return (time.perf_counter_ns() - start) / len(calls)


def turn(measure: str) -> float:
    return nanoseconds(*WORK[measure])


def warm_up() -> str:
    """Lets the allocator grow, and returns what it runs on."""
    import torch

    for measure in [*WORK, *WORK]:
        turn(measure)
    contest.check_pool_was_used()
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"


def main() -> None:
    parser = contest.new_parser(__doc__, rounds=15)
    parser.add_argument(
        "--processes",
        type=contest.positive,
        default=3,
        help="how often the rounds are repeated in new processes (%(default)s)",
    )
    arguments = parser.parse_args()
    report = contest.Report(contest.ON_GPU)
    # The layout of a process's memory moves its times by a few percent for as long as it lives.
    for _ in range(arguments.processes):
        with contextlib.ExitStack() as stack:
            processes = {a.name: stack.enter_context(contest.start(a)) for a in contest.ON_GPU}
            for warming in [process.submit(warm_up) for process in processes.values()]:
                where = warming.result()
            for round_number in range(arguments.rounds):
                for measure in WORK:
                    for allocator in contest.in_turn(contest.ON_GPU, round_number):
                        figure = processes[allocator.name].submit(turn, measure).result()
                        report.add(allocator, {measure: figure})
    turns = arguments.processes * arguments.rounds
    report.publish(
        f"torch.empty() and its free, {where}: {turns} turns of {CALLS} calls", arguments.json
    )


if __name__ == "__main__":
    main()
