"""Times clipping and AdamW in Tidegate and in PyTorch, in turns on the same cores.

Needs PyTorch, 4 GB of memory and `./dev bazel build //bench:bench`. To choose the cores, run it
under taskset. The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

LEAST_SPEEDUP = 1.4
LEAST_SHARE_OF_BANDWIDTH = 0.85
STEPS = 15


def run_tidegate(bench: Path) -> dict[str, float]:
    """Returns the counters of BM_ClipAndAdamW."""
    command = [str(bench), "--benchmark_filter=^BM_ClipAndAdamW", "--benchmark_format=json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    counters: dict[str, float] = json.loads(output)["benchmarks"][0]
    return counters


def run_torch(parameters: int, threads: int) -> float:
    """Returns the median time of a step, in milliseconds."""
    torch.set_num_threads(threads)
    weights = torch.nn.Parameter(torch.ones(parameters))
    gradient = torch.empty(parameters).uniform_(-1, 1)
    weights.grad = torch.empty(parameters)
    optimizer = torch.optim.AdamW([weights], betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    times = []
    for _ in range(1 + STEPS):
        # Clipping changed it in place.
        weights.grad.copy_(gradient)
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_([weights], 1.0)
        optimizer.step()
        times.append(time.perf_counter() - start)
    # The first step allocates the moments.
    return statistics.median(times[1:]) * 1e3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    built = Path(__file__).resolve().parents[1] / "bazel-bin/bench/bench"
    parser.add_argument("--bench", type=Path, default=built, help="the benchmark program")
    parser.add_argument("--rounds", type=int, default=3, help="how many turns each gets")
    arguments = parser.parse_args()
    if not arguments.bench.is_file():
        parser.error(f"there is no {arguments.bench}. Run ./dev bazel build //bench:bench")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    speedups, shares = [], []
    for _ in range(arguments.rounds):
        ours = run_tidegate(arguments.bench)
        theirs = run_torch(int(ours["parameters"]), int(ours["threads"]))
        speedups.append(theirs / ours["median_ms"])
        shares.append(ours["of_bandwidth"])
        print(
            f"{ours['parameters']:,.0f} parameters, {ours['threads']:.0f} threads: "
            f"Tidegate {ours['median_ms']:.1f} ms, PyTorch {torch.__version__} {theirs:.1f} ms, "
            f"memory {ours['bandwidth_GBps']:.1f} GB/s"
        )
    speedup, share = statistics.median(speedups), statistics.median(shares)
    print(f"{speedup:.2f} times PyTorch's speed (target {LEAST_SPEEDUP})")
    print(f"{share:.0%} of memory bandwidth (target {LEAST_SHARE_OF_BANDWIDTH:.0%})")
    return 0 if speedup >= LEAST_SPEEDUP and share >= LEAST_SHARE_OF_BANDWIDTH else 1


if __name__ == "__main__":
    sys.exit(main())
