"""Times training under a total beside the plain script, and compares their memory and their bits.

Each variant has a process of its own, and they take turns a step at a time. The weights are random,
so nothing is downloaded. Needs the tidegate package, transformers, 12 GB of memory and 12 GB of
disk, and for LoRA peft.
"""

import argparse
import contextlib
import hashlib
import json
import mmap
import multiprocessing
import os
import re
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import tidegate.torch
import torch
import transformers

MIB = 1 << 20
# The first step is for learning, and the second still meets a few things for the first time.
WARM_UP = 2
PIECE = 2 * MIB


class Row(NamedTuple):
    model: str
    #: "stock", "ours" or "lora".
    optimizer: str
    tokens: int
    #: In MiB, or below 1 as a share of the plain run's memory. None gives no number.
    total: float | None


ROWS = {
    "stock": Row("smollm2", "stock", 512, 640),
    "ours": Row("smollm2", "ours", 512, 448),
    "gpt2": Row("gpt2-355m", "ours", 512, 0.1),
    "lora": Row("smollm2", "lora", 1024, 0.5),
    "fits": Row("smollm2", "stock", 512, None),
    "llama-1b": Row("llama-1b", "ours", 2048, 0.25),
    "tiny": Row("tiny", "ours", 64, 24),
}


def configure(model: str) -> Any:
    if model == "gpt2-355m":
        return transformers.GPT2Config(n_layer=24, n_head=16, n_embd=1024)
    names = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    names += ["num_attention_heads", "num_key_value_heads"]
    shape = {
        "smollm2": (49152, 576, 1536, 30, 9, 3),
        "llama-1b": (32000, 2048, 5632, 22, 32, 4),
        "tiny": (512, 256, 512, 8, 4, 4),
    }[model]
    sizes: dict[str, Any] = dict(zip(names, shape, strict=True))
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=True)


def peak_resident_bytes() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def shard_with_cpu_offload(model: Any) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    torch.distributed.init_process_group(
        store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1
    )
    for module in (*model.model.layers, model):
        fully_shard(module, offload_policy=CPUOffloadPolicy())


class Script:
    """An ordinary training script. `variant` is "plain", "tidegate", "fsdp" or "save_on_cpu"."""

    def __init__(self, row: Row, variant: str, total: int | None, folder: str, device: str) -> None:
        self._row, self._variant, self._device = row, variant, torch.device(device)
        self._config = transformers.AutoConfig.from_pretrained(folder)
        # Whatever is imported lazily comes before the count of memory begins.
        kind = getattr(transformers, self._config.architectures[0])
        torch.optim.SGD([torch.ones(1)])
        if row.optimizer == "lora":
            import peft
        Path("/proc/self/clear_refs").write_text("5")
        self._memory_before = peak_resident_bytes()

        self._handle = None
        if total is not None:
            with torch.device("meta"):
                model = kind(self._config)
            self._handle = tidegate.torch.offload(
                model, total_budget=total, checkpoint=folder, device=device, spill_dir=folder
            )
        else:
            model = kind.from_pretrained(folder)
            if variant == "tidegate":
                self._handle = tidegate.torch.offload(model, device=device)
            elif variant == "fsdp":
                shard_with_cpu_offload(model)
            else:
                model.to(device)
        torch.manual_seed(0)
        if row.optimizer == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
        self._model = model.train()
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        ours = row.optimizer == "ours" and variant != "fsdp"
        self._optimizer = (tidegate.torch.AdamW if ours else torch.optim.AdamW)(trainable, lr=1e-4)
        self._digest = hashlib.sha256()

    def step(self) -> float:
        """Returns its seconds."""
        tokens = torch.randint(self._config.vocab_size, (1, self._row.tokens)).to(self._device)
        saving: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        if self._variant == "save_on_cpu":
            saving = torch.autograd.graph.save_on_cpu(pin_memory=True)
        start = time.perf_counter()
        with saving:
            loss = self._model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._digest.update(repr(loss.item()).encode())
        return time.perf_counter() - start

    def figures(self) -> dict[str, Any]:
        memory = peak_resident_bytes() - self._memory_before
        if self._device.type == "cuda":
            memory = torch.cuda.max_memory_reserved(self._device)
        figures: dict[str, Any] = {"memory_bytes": memory}
        if self._handle is not None:
            frozen = sum(p.nbytes for p in self._model.parameters() if not p.requires_grad)
            figures |= self._handle.stats() | self._handle.plan() | {"frozen_bytes": frozen}
        return figures

    def bits(self) -> str:
        """Of all losses so far, and of the weights."""
        for parameter in self._model.parameters() if self._variant != "fsdp" else ():
            self._digest.update(parameter.detach().cpu().numpy().data)
        return self._digest.hexdigest()[:16]


def serve(connection: Connection, *arguments: Any) -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    script = Script(*arguments)
    while (method := connection.recv()) is not None:
        connection.send(getattr(script, method)())


@contextlib.contextmanager
def in_a_process(*arguments: Any) -> Iterator[Callable[[str], Any]]:
    """Gives a function that calls a method of a Script there."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, *arguments))
    process.start()
    theirs.close()

    def call(method: str) -> Any:
        ours.send(method)
        result = ours.recv()
        # OpenMP's threads spin for a while, and would slow the next variant down.
        time.sleep(0.3)
        return result

    try:
        yield call
    finally:
        process.kill()
        process.join()


class Disk:
    """Plain direct reads and writes of one file."""

    def __init__(self, folder: str) -> None:
        self._file = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT)
        memory = mmap.mmap(-1, 128 * PIECE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory = memoryview(memory)
        self.move(0, 512 * PIECE)

    def close(self) -> None:
        os.close(self._file)

    def move(self, read: int, written: int, seconds: float = 0) -> float:
        """Spreads them over `seconds`, and returns how long that took."""
        start, pieces, writes = time.perf_counter(), (read + written) // PIECE, 0
        for n in range(pieces):
            piece, offset = self._memory[n % 128 * PIECE :][:PIECE], n % 512 * PIECE
            if writes < (n + 1) * written / (read + written):
                writes += os.pwrite(self._file, piece, offset) // PIECE
            else:
                os.preadv(self._file, [piece], offset)
            if (early := start + seconds * n / pieces - time.perf_counter()) > 0:
                time.sleep(early)
        return time.perf_counter() - start


def fewest_bytes(figures: dict[str, Any]) -> tuple[int, int]:
    """What is alive at the peak and does not fit is read each step, and unless frozen written."""
    peak = figures["resident_budget_bytes"] * 15 // 16
    excess = max(peak - figures["total_budget_bytes"], 0)
    return excess, max(excess - figures["frozen_bytes"], 0)


def measure(row: Row, folder: str, options: argparse.Namespace) -> dict[str, Any]:
    on_disk = options.device == "cpu" and row.total is not None
    with contextlib.ExitStack() as stack:

        def start(variant: str, total: int | None = None) -> Callable[[str], Any]:
            call = stack.enter_context(in_a_process(row, variant, total, folder, options.device))
            for _ in range(WARM_UP):
                call("step")
            return call

        calls = {"plain": start("plain")}
        total = None
        if row.total is not None:
            plain_memory = calls["plain"]("figures")["memory_bytes"]
            total = int(row.total * (MIB if row.total >= 1 else plain_memory))
        calls["tidegate"] = start("tidegate", total)
        if options.device != "cpu":
            calls |= {variant: start(variant) for variant in ("fsdp", "save_on_cpu")}

        before = calls["tidegate"]("figures")
        samples: dict[str, list[float]] = {variant: [] for variant in calls}
        for _ in range(options.rounds):
            for variant, call in calls.items():
                samples[variant].append(call("step"))
        figures = {variant: call("figures") for variant, call in calls.items()}
        same_bits = calls["plain"]("bits") == calls["tidegate"]("bits")
        own = figures["tidegate"]
        moved = [(own[k] - before[k]) // options.rounds for k in ("loaded_bytes", "stored_bytes")]

        if on_disk:
            disk = stack.enter_context(contextlib.closing(Disk(folder)))
            samples["disk"] = [disk.move(*fewest_bytes(own)) for _ in range(3)]
            # A virtual disk takes its time from the cores that compute.
            for _ in range(0 if options.totals else options.rounds):
                pace = 0.9 * statistics.median(samples["tidegate"])
                beside = threading.Thread(target=disk.move, args=(*moved, pace))
                beside.start()
                seconds_beside = calls["plain"]("step")
                samples.setdefault("plain beside the same transfers", []).append(seconds_beside)
                beside.join()

    seconds = {variant: statistics.median(times) for variant, times in samples.items()}
    waited = (own["waited_seconds"] - before["waited_seconds"]) / options.rounds
    return {
        "total_mib": total and round(total / MIB),
        "ratio": round(seconds["tidegate"] / max(seconds["plain"], seconds.get("disk", 0)), 3),
        "same_bits": same_bits,
        "seconds": {variant: round(value, 3) for variant, value in seconds.items()},
        "memory_mib": {variant: f["memory_bytes"] // MIB for variant, f in figures.items()},
        "per_step": {
            "loaded_mib": moved[0] // MIB,
            "stored_mib": moved[1] // MIB,
            "waited_seconds": round(waited, 3),
        },
        "samples": {variant: [round(t, 3) for t in times] for variant, times in samples.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", default="stock,ours,gpt2,lora,fits", help=", ".join(ROWS))
    parser.add_argument("--totals", help="in MiB, in place of each row's own: 448,640")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", default="/var/tmp", help="on the disk that is to be used")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.rows.split(",")) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}")

    transformers.logging.disable_progress_bar()
    results = []
    for name in options.rows.split(","):
        row = ROWS[name]
        with tempfile.TemporaryDirectory(dir=options.directory) as folder:
            torch.manual_seed(0)
            model: Any = transformers.AutoModelForCausalLM.from_config(configure(row.model))
            model.save_pretrained(folder)
            del model
            for total in map(float, options.totals.split(",")) if options.totals else [row.total]:
                results.append({"row": name, **measure(row._replace(total=total), folder, options)})
                if not options.json:
                    print({k: v for k, v in results[-1].items() if k != "samples"}, flush=True)
    if options.json:
        print(json.dumps(results))
    # A GPU's kernels may add in another order from run to run.
    if options.device == "cpu" and not all(result["same_bits"] for result in results):
        raise SystemExit("a run under a total has other bits than the plain run")


if __name__ == "__main__":
    main()
