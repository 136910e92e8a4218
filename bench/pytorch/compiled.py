"""Times a compiled GPT-2 in a quarter of its size, beside the same compiled and resident.

The model has 355M parameters and takes 512 tokens. Each variant has a process of its own, and they
take turns. The checkpoint is dropped from the page cache before each pass. It needs transformers,
a C++ compiler for Inductor, 4 GB of memory and 1.5 GB of disk.
"""

import argparse
import hashlib
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

import cold
import contest
from contest import MIB, Allocator

VARIANTS = Allocator("Tidegate"), Allocator("resident")

# In a variant's process, what runs one pass.
_passes: list[Callable[[], Any]] = []


def write_checkpoint(folder: Path, options: argparse.Namespace) -> None:
    """The weights are random, so nothing is downloaded."""
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    config = transformers.GPT2Config(
        n_layer=options.layers, n_head=options.heads, n_embd=64 * options.heads
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def prepare(offloads: bool, folder: Path, options: argparse.Namespace) -> str:
    """Builds, compiles and warms up the model. Returns a hash of its result."""
    import tidegate.torch
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    model: Any
    if offloads:
        with torch.device("meta"):
            config = transformers.GPT2Config.from_pretrained(folder)
            model = transformers.GPT2LMHeadModel(config)
        budget = sum(parameter.nbytes for parameter in model.parameters()) // 4
        tidegate.torch.offload(model, budget, device=options.device, checkpoint=folder)
    else:
        model = transformers.GPT2LMHeadModel.from_pretrained(folder)
        # The weights leave the file's mapping, so that the file can leave the page cache.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(options.device, copy=True)
    model.eval()
    for module in [model] if options.whole else model.transformer.h:
        module.compile(fullgraph=True)
    torch.manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, options.tokens)).to(options.device)

    def run() -> Any:
        with torch.no_grad():
            logits = model(tokens, use_cache=False).logits
        if logits.is_cuda:
            torch.cuda.synchronize()
        return logits

    _passes.append(run)
    # The first pass learns the order, and the second lays the plan out.
    run()
    return hashlib.sha256(run().cpu().numpy()).hexdigest()


def one_pass(folder: Path) -> dict[str, float]:
    from torch._dynamo.utils import counters

    cold.evict(folder)
    cold.reset_peak()
    fetched, start = cold.figure("io", "read_bytes"), time.perf_counter()
    _passes[0]()
    return {
        "milliseconds for a pass": 1000 * (time.perf_counter() - start),
        "MiB read from the disk": (cold.figure("io", "read_bytes") - fetched) / MIB,
        "MiB of VmHWM": cold.peak() / MIB,
        "graphs": counters["stats"]["unique_graphs"],
    }


def measure(processes: dict[str, Executor], folder: Path, options: argparse.Namespace) -> None:
    processes["resident"].submit(write_checkpoint, folder, options).result()
    results = {
        process.submit(prepare, name == "Tidegate", folder, options).result()
        for name, process in processes.items()
    }
    if len(results) != 1:
        sys.exit("the offloaded model's result differs from the resident one's")
    report = contest.Report(VARIANTS)
    for round_number in range(options.rounds):
        for variant in contest.in_turn(VARIANTS, round_number):
            report.add(variant, processes[variant.name].submit(one_pass, folder).result())
            # What is being loaded for the next pass would otherwise slow the other variant.
            time.sleep(0.2)
    what = "the whole model" if options.whole else "each block"
    setting = f"GPT-2 with {options.layers} layers on {options.device}, {options.tokens} tokens"
    report.publish(f"{setting}, {what} compiled", options.json)


def main() -> None:
    parser = contest.new_parser(__doc__, rounds=9)
    parser.add_argument("--whole", action="store_true", help="compile the model as one graph")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=contest.positive, default=512)
    parser.add_argument("--layers", type=contest.positive, default=24)
    parser.add_argument("--heads", type=contest.positive, default=16, help="each is 64 wide")
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    options = parser.parse_args()
    processes = {variant.name: contest.start(variant) for variant in VARIANTS}
    try:
        with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=options.directory) as folder:
            measure(processes, Path(folder), options)
    finally:
        for process in processes.values():
            process.shutdown()


if __name__ == "__main__":
    main()
