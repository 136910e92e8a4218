"""Times an offloaded GPT-2 on the CPU, beside the resident model and Accelerate's disk_offload.

The variants take turns, and none finds its weights in the page cache. Needs the tidegate package,
transformers, peft, accelerate, 8 GB of memory and 5 GB of disk. The exit status is 1 if an aim is
missed.
"""

import argparse
import copy
import json
import mmap
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import peft
import tidegate.torch
import torch
import transformers

MIB = 1 << 20
# Large enough that the kernel splits one read into many requests and keeps the disk busy.
READ_SIZE = 32 * MIB


class Row(NamedTuple):
    tokens: int
    #: The most that Tidegate may take, as a multiple of the baseline.
    aim: float
    rounds: int
    #: As a multiple of the model's size.
    budget: float = 0.25
    train: bool = False


ROWS = {
    "forward-128": Row(128, aim=1.2, rounds=5),
    "forward-512": Row(512, aim=1.2, rounds=5),
    "lora-512": Row(512, aim=1.15, rounds=3, train=True),
    "fits-128": Row(128, aim=1.02, rounds=15, budget=2),
}


class Variant(NamedTuple):
    run: Callable[[], Any]
    #: Called before each run, and not timed.
    prepare: Callable[[], None] = lambda: None


@dataclass
class Result:
    row: str
    #: The median of each variant.
    seconds: dict[str, float]
    samples: dict[str, list[float]]
    #: Tidegate's time over the larger of the resident time and the read time.
    ratio: float
    aim: float
    budget: int
    peak_device_bytes: int
    #: Tidegate's counters, for one timed pass.
    per_pass: dict[str, float]


def size_of(model: Any) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def fetched_bytes() -> int:
    """How much this process has read from storage rather than from the page cache."""
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[fields.index("read_bytes:") + 1])


def evict(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def direct_reads(model: Any, size: int, path: Path) -> Variant:
    """Reads `size` bytes of the model's weights from one file, and does nothing else."""
    if not path.exists():
        with path.open("wb") as file:
            for parameter in model.parameters():
                file.write(parameter.detach().numpy())
            file.flush()
            os.fsync(file)
    buffer = memoryview(mmap.mmap(-1, READ_SIZE))
    size += -size % mmap.PAGESIZE

    def run() -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        for offset in range(0, size, READ_SIZE):
            os.preadv(descriptor, [buffer[: size - offset]], offset)
        os.close(descriptor)

    return Variant(run)


def accelerated(model: Any, batch: Any, directory: Path) -> Variant:
    """The forward pass under disk_offload, after a first one that proves its files are cold."""
    offloaded = accelerate.disk_offload(copy.deepcopy(model), directory, torch.device("cpu"))
    variant = Variant(forward(offloaded, batch).run, lambda: evict(directory))
    variant.prepare()
    before = fetched_bytes()
    variant.run()
    if fetched_bytes() - before < size_of(model) / 2:
        sys.exit(f"the files in {directory} stay cached. Give a --directory on a disk")
    return variant


def forward(model: Any, batch: Any) -> Variant:
    def run() -> Any:
        with torch.no_grad():
            return model(batch, use_cache=False).logits

    return Variant(run)


def training_step(model: Any, batch: Any) -> Variant:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

    def run() -> Any:
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return Variant(run)


def take_turns(variants: dict[str, Variant], rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(rounds):
        for name, variant in variants.items():
            variant.prepare()
            start = time.perf_counter()
            variant.run()
            samples[name].append(time.perf_counter() - start)
    return samples


def measure(name: str, model: Any, rounds: int | None, directory: Path) -> Result:
    row = ROWS[name]
    rounds = rounds or row.rounds
    budget = int(size_of(model) * row.budget)
    batch = torch.randint(model.config.vocab_size, (1, row.tokens))
    if row.train:
        lora = peft.LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True)
        model = peft.get_peft_model(copy.deepcopy(model), lora).train()
    offloaded = copy.deepcopy(model)
    handle = tidegate.torch.offload(offloaded, budget, device="cpu", spill_dir=directory)
    work = training_step if row.train else forward
    variants = {"resident": work(model, batch), "tidegate": work(offloaded, batch)}

    # The first pass learns the order and the second lays the plan out.
    if not torch.equal(variants["resident"].run(), variants["tidegate"].run()):
        sys.exit(f"{name}: the offloaded model's result differs from the resident one's")
    variants["tidegate"].run()
    compare = not row.train and row.budget < 1
    if compare:
        # Only a pass that follows the plan tells how many bytes the plan reads.
        loaded = -handle.stats()["loaded_bytes"]
        variants["tidegate"].run()
        loaded += handle.stats()["loaded_bytes"]
        variants["accelerate"] = accelerated(model, batch, directory / "accelerate")
        # A plan that reads a weight twice earns no more time for it.
        variants["read"] = direct_reads(model, min(loaded, size_of(model)), directory / "weights")

    before = handle.stats()
    samples = take_turns(variants, rounds)
    after = handle.stats()
    handle.remove()
    seconds = {variant: statistics.median(times) for variant, times in samples.items()}
    counters = ("loaded_bytes", "stored_bytes", "misses", "waited_seconds")
    return Result(
        row=name,
        seconds=seconds,
        samples=samples,
        ratio=seconds["tidegate"] / max(seconds["resident"], seconds.get("read", 0)),
        aim=row.aim,
        budget=budget,
        peak_device_bytes=int(after["peak_device_bytes"]),
        per_pass={key: (after[key] - before[key]) / rounds for key in counters},
    )


def print_table(results: list[Result]) -> None:
    variants = ("resident", "read", "tidegate", "accelerate")
    table = [["", *variants, "ratio", "aim", "", "accelerate/resident", "loaded", "waited"]]
    for result in results:
        seconds = result.seconds
        theirs = seconds.get("accelerate")
        table.append(
            [
                result.row,
                *(f"{seconds[name]:.3f} s" if name in seconds else "-" for name in variants),
                f"{result.ratio:.3f}",
                f"{result.aim:.2f}",
                "met" if result.ratio <= result.aim else "MISSED",
                f"{theirs / seconds['resident']:.2f}" if theirs else "-",
                f"{result.per_pass['loaded_bytes'] / MIB:.0f} MiB",
                f"{result.per_pass['waited_seconds']:.3f} s",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    print("The ratio is Tidegate's time over the larger of the resident time and the read time.")
    print("The read time is for plain direct reads of as many bytes as Tidegate loads in a pass.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--rounds", type=positive, help="turns for each; 3 to 15 by default")
    parser.add_argument("--layers", type=positive, default=24)
    parser.add_argument("--heads", type=positive, default=16, help="each adds 64 to the width")
    parser.add_argument("--vocabulary", type=positive, default=50257)
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    arguments = parser.parse_args()
    if not arguments.directory.is_dir():
        parser.error(f"{arguments.directory} is not a directory")

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=arguments.vocabulary,
        n_layer=arguments.layers,
        n_head=arguments.heads,
        n_embd=64 * arguments.heads,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=arguments.directory) as scratch:
        try:
            results = [measure(r, model, arguments.rounds, Path(scratch)) for r in arguments.rows]
        except tidegate.BudgetError as error:
            parser.error(f"{error} Give more --layers or a smaller --vocabulary")

    setting = {
        "parameters": model.num_parameters(),
        "bytes": size_of(model),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "accelerate": accelerate.__version__,
    }
    if arguments.json:
        print(json.dumps({**setting, "rows": [asdict(result) for result in results]}, indent=2))
    else:
        print(", ".join(f"{name} {value}" for name, value in setting.items()))
        print_table(results)
    return 0 if all(result.ratio <= result.aim for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
