"""Compares `tidegate train` with PyTorch on the same cores, in one run.

    speed         GPT-2 124M at 4 x 256 tokens in fp32: PyTorch, resident, and in 512 MiB
    check FOLDER  Ten steps from a Hugging Face GPT-2, such as distilbert/distilgpt2

It needs torch, transformers and `./dev build`. The exit status is 1 if a target is missed.
"""

import argparse
import array
import itertools
import json
import mmap
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
MIB = 1 << 20
ROWS = 4
BUDGET_MIB = 512
LEARNING_RATE = 3e-4
# Tidegate's first update is part of its second step, and has no moments to read yet.
WARM_UP_STEPS = 2
GPT2_124M = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}


@dataclass
class Usage:
    """What a process has used so far, or in one step."""

    seconds: float
    processor_seconds: float
    read_bytes: float
    written_bytes: float

    @staticmethod
    def of(pid: int) -> "Usage":
        stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        io = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
        processor = (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK")
        return Usage(time.monotonic(), processor, int(io["read_bytes"]), int(io["write_bytes"]))


def median_step(samples: list[Usage]) -> Usage:
    """From samples taken at the end of each step, leaving out the warm-up."""
    columns = zip(*map(astuple, samples[WARM_UP_STEPS - 1 :]), strict=True)
    return Usage(*(statistics.median(b - a for a, b in itertools.pairwise(c)) for c in columns))


@dataclass
class Job:
    """What both sides train."""

    command: Path
    folder: Path
    checkpoint: Path | None
    tokens: list[int]
    length: int
    steps: int
    threads: int


@dataclass
class Run:
    output: Path
    metrics: list[dict[str, float]]
    step_ends: list[Usage]
    peak_resident_bytes: int


def write_config(job: Job) -> Path:
    (job.folder / "train.bin").write_bytes(array.array("I", job.tokens).tobytes())
    tables: dict[str, Any] = {
        "model": {"checkpoint": str(job.checkpoint.resolve())} if job.checkpoint else GPT2_124M,
        "data": {
            "path": "train.bin",
            "format": "uint32",
            "sequence_length": job.length,
            "order": "sequential",
        },
        "training": {
            "batch_size": ROWS,
            "max_steps": job.steps,
            "precision": "fp32",
            "learning_rate": LEARNING_RATE,
            "weight_decay": 0.1,
            "adam_beta1": 0.9,
            "adam_beta2": 0.95,
            "adam_eps": 1e-8,
            "grad_clip": 1.0,
            "warmup_steps": 0,
            "min_lr_ratio": 1.0,
            "cpu_threads": job.threads,
        },
    }
    path = job.folder / "config.toml"
    with path.open("w") as file:
        for name, table in tables.items():
            print(f"[{name}]", file=file)
            for key, value in table.items():
                print(f"{key} = {json.dumps(value, ensure_ascii=False)}", file=file)
    return path


def run_tidegate(job: Job, name: str, *flags: str) -> Run:
    """Watches from outside: a step has ended when its line of metrics appears.

    The peak is true only before torch is imported, since a child's starts at its parent's.
    """
    output = job.folder / name
    metrics = output / "metrics.jsonl"
    process = subprocess.Popen(
        [job.command, "train", write_config(job), "--output", output, "--device", "host", *flags],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"TIDEGATE_SPILL_DIR": str(job.folder)},
    )
    step_ends: list[Usage] = []
    while True:
        while metrics.exists() and metrics.read_text().count("\n") > len(step_ends):
            step_ends.append(Usage.of(process.pid))
        pid, status, usage = os.wait4(process.pid, os.WNOHANG)
        if pid:
            break
        time.sleep(0.01)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"tidegate train ended with status {process.returncode}")
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Run(output, lines, step_ends, usage.ru_maxrss * 1024)


def load_torch_model(checkpoint: Path | None) -> Any:
    import transformers

    if checkpoint is None:
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2_124M)).eval()
    model, notes = transformers.GPT2LMHeadModel.from_pretrained(
        checkpoint, output_loading_info=True
    )
    if notes["missing_keys"] or notes["mismatched_keys"]:
        sys.exit(f"transformers did not load all of {checkpoint}: {notes}")
    # eval() turns dropout off.
    return model.float().eval()


def torch_loss(job: Job, model: Any, step: int) -> Any:
    import torch

    count = ROWS * job.length
    tokens = torch.tensor(job.tokens[step * count : (step + 1) * count + 1])
    logits = model(tokens[:-1].view(ROWS, job.length), use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:])


def torch_steps(job: Job, model: Any) -> Iterator[tuple[float, float]]:
    """Yields each step's loss and gradient norm."""
    import torch

    torch.set_num_threads(job.threads)
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (0.0, 0.1)]
    for name, parameter in model.named_parameters():
        groups[".h." in name and parameter.dim() == 2]["params"].append(parameter)
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, betas=(0.9, 0.95), eps=1e-8, fused=True)
    for step in range(job.steps):
        loss = torch_loss(job, model, step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item()


def disk_seconds(folder: Path, step: Usage) -> float:
    """The disk's best time for a step's bytes, past the page cache, several requests at once."""
    block, blocks, depth = 8 * MIB, 256, 4
    file = os.open(folder / "disk", os.O_RDWR | os.O_CREAT | os.O_DIRECT, 0o600)
    buffers = [mmap.mmap(-1, block) for _ in range(depth)]
    for buffer in buffers:
        buffer.write(random.randbytes(block))

    def transfer(writes: list[bool]) -> float:
        def lane(first: int) -> None:
            for index in range(first, len(writes), depth):
                move = os.pwritev if writes[index] else os.preadv
                if move(file, [buffers[first]], index % blocks * block) != block:
                    raise OSError(f"a short transfer in {folder}: is the disk full?")

        start = time.monotonic()
        with ThreadPoolExecutor(depth) as pool:
            list(pool.map(lane, range(depth)))
        return time.monotonic() - start

    transfer([True] * blocks)
    in_turn = [False] * round(step.read_bytes / block) + [True] * round(step.written_bytes / block)
    seconds = min(transfer(in_turn), transfer(random.sample(in_turn, len(in_turn))))
    os.close(file)
    return seconds


def verdict(what: str, value: float, limit: float) -> bool:
    met = value <= limit
    print(f"{what}: {value:.4g}, at most {limit:.4g}: {'met' if met else 'MISSED'}")
    return met


def speed(job: Job) -> list[bool]:
    resident_run = run_tidegate(job, "resident")
    budget_run = run_tidegate(job, "budget", "--budget", f"{BUDGET_MIB}MiB")
    # The end of the last step cannot be told from the start of the saving.
    resident, budget = (median_step(run.step_ends[:-1]) for run in (resident_run, budget_run))
    if not budget.read_bytes:
        sys.exit(f"nothing was read from a disk. Is {job.folder} in memory? Choose another --dir.")
    disk = disk_seconds(job.folder, budget)
    steps = itertools.islice(torch_steps(job, load_torch_model(None)), job.steps - 1)
    torch = median_step([Usage.of(os.getpid()) for _ in steps])

    print(f"The median of {job.steps - WARM_UP_STEPS - 1} steps, on {job.threads} threads:")
    print(f"{'':12}{'tokens/s':>10}{'seconds':>10}{'processor':>11}")
    for name, step in ("PyTorch", torch), ("resident", resident), (f"{BUDGET_MIB} MiB", budget):
        rate = ROWS * job.length / step.seconds
        print(f"{name:12}{rate:10.1f}{step.seconds:10.2f}{step.processor_seconds:11.2f}")
    read, written = budget.read_bytes / MIB, budget.written_bytes / MIB
    print(f"A step reads {read:.0f} MiB and writes {written:.0f} MiB: {disk:.2f} s of the disk's.")
    pairs = zip(resident_run.metrics, budget_run.metrics, strict=True)
    bound = max(resident.seconds, disk)
    return [
        verdict("resident time over PyTorch's", resident.seconds / torch.seconds, 1),
        verdict("time in the budget over the resident or the disk's", budget.seconds / bound, 1.15),
        verdict("peak resident MiB", budget_run.peak_resident_bytes / MIB, BUDGET_MIB + 128),
        verdict("steps that the budget changed", sum(a != b for a, b in pairs), 0),
    ]


def check(job: Job) -> list[bool]:
    run = run_tidegate(job, "check")
    model = load_torch_model(job.checkpoint)
    loss_errors, norm_errors = [], []
    print(f"step{'loss':>12}{'PyTorch':>12}{'norm':>12}{'PyTorch':>12}")
    for ours, (loss, norm) in zip(run.metrics, torch_steps(job, model), strict=True):
        figures = (ours["loss"], loss, ours["grad_norm"], norm)
        print(f"{ours['step']:4}" + "".join(f"{figure:12.6f}" for figure in figures))
        loss_errors.append(abs(ours["loss"] / loss - 1))
        norm_errors.append(abs(ours["grad_norm"] / norm - 1))
    saved, trained = (torch_loss(job, m, 0).item() for m in (load_torch_model(run.output), model))
    return [
        verdict("relative error of the losses", max(loss_errors), 1e-4),
        verdict("relative error of the gradient norms", max(norm_errors), 1e-3),
        verdict("relative error of the saved model's loss", abs(saved / trained - 1), 1e-4),
    ]


def tokenize_manual(checkpoint: Path) -> list[int]:
    """Real text, on which a trained model is as sure of itself as in use."""
    import transformers

    text = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
    return list(transformers.AutoTokenizer.from_pretrained(checkpoint).encode(text, verbose=False))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tidegate", type=Path, default=ROOT / "bazel-bin/tools/tidegate")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--dir", default="/var/tmp", help="on the disk to measure, with 10 GB free")
    modes = parser.add_subparsers(dest="mode", required=True)
    modes.add_parser("speed").add_argument("--steps", type=int, default=5, help="how many to time")
    modes.add_parser("check").add_argument("folder", type=Path, help="with its tokenizer")
    options = parser.parse_args()
    if options.mode == "speed" and options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.tidegate.is_file():
        parser.error(f"there is no {options.tidegate}. Run ./dev build.")

    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=options.dir) as name:
        command, folder = options.tidegate, Path(name).resolve()
        if options.mode == "speed":
            steps = WARM_UP_STEPS + options.steps + 1
            words = range(GPT2_124M["vocab_size"])
            tokens = random.Random(0).choices(words, k=steps * ROWS * 256 + 1)
            results = speed(Job(command, folder, None, tokens, 256, steps, options.threads))
        else:
            tokens = tokenize_manual(options.folder)
            results = check(Job(command, folder, options.folder, tokens, 128, 10, options.threads))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
