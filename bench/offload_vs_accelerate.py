"""Times offloaded models beside the resident ones, Accelerate, and diffusers' group offloading.

The variants take turns, and on the CPU none finds its weights in the page cache. Needs the tidegate
package, transformers, peft, accelerate, 8 GB of memory and 5 GB of disk. The QLoRA row needs
bitsandbytes, and group offloading needs diffusers and a GPU.
"""

import argparse
import copy
import importlib.util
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
from typing import Any, NamedTuple, cast

import accelerate
import peft
import tidegate.torch
import torch
import transformers

MIB = 1 << 20
# Large enough that the kernel splits one read into many requests and keeps the disk busy.
READ_SIZE = 32 * MIB


class Row(NamedTuple):
    model: str
    work: str
    tokens: int
    rounds: int
    #: As a multiple of the model's size.
    budget: float = 0.25


ROWS = {
    "decode-97": Row("smollm2", "decode", 32, rounds=9, budget=0.97),
    "decode-50": Row("smollm2", "decode", 32, rounds=5, budget=0.5),
    "forward-128": Row("gpt2", "forward", 128, rounds=7),
    "forward-512": Row("gpt2", "forward", 512, rounds=5),
    "lora-512": Row("gpt2", "train", 512, rounds=3),
    "qlora-512": Row("nf4", "train", 512, rounds=7),
    "fits-128": Row("gpt2", "forward", 128, rounds=15, budget=2),
}


class Variant(NamedTuple):
    run: Callable[[], Any]
    #: Called before each run, and not timed.
    prepare: Callable[[], None] = lambda: None


#: Takes a model and a batch.
Work = Callable[[Any, Any], Variant]


@dataclass
class Result:
    row: str
    #: The median of each variant.
    seconds: dict[str, float]
    samples: dict[str, list[float]]
    #: Tidegate's time over the larger of the resident time and the read time.
    ratio: float
    budget: int
    peak_device_bytes: int
    #: Tidegate's counters, for one timed pass.
    per_pass: dict[str, float]


def size_of(model: Any) -> int:
    scales = (getattr(parameter, "quant_state", None) for parameter in model.parameters())
    tensors = [*model.parameters(), *(state.absmax for state in scales if state is not None)]
    return sum(tensor.nbytes for tensor in tensors)


def build(row: Row, options: argparse.Namespace, directory: Path) -> Any:
    """The weights are random, so nothing is downloaded."""
    torch.manual_seed(0)
    width, model = 64 * options.heads, cast(Any, None)
    if row.model == "gpt2":
        dropouts = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        shape = {"n_layer": options.layers, "n_head": options.heads, "n_embd": width}
        config = transformers.GPT2Config(vocab_size=options.vocabulary, **shape, **dropouts)
        model = transformers.GPT2LMHeadModel(config)
    elif row.model == "smollm2":
        # SmolLM2-135M's shape, and the type that from_pretrained() gives it.
        config = transformers.LlamaConfig(
            vocab_size=min(49152, options.vocabulary),
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=30,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        # Embeddings are not quantised, and a large one would be over a quarter of the whole.
        config = transformers.LlamaConfig(
            vocab_size=min(4096, options.vocabulary),
            hidden_size=width,
            intermediate_size=width * 11 // 4,
            num_hidden_layers=options.layers,
            num_attention_heads=options.heads,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(directory / "llama")
        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            directory / "llama", quantization_config=nf4, device_map=str(options.device)
        )
    return model.eval().to(options.device)


def with_adapters(model: Any) -> Any:
    is_gpt2 = model.config.model_type == "gpt2"
    targets = ["c_attn"] if is_gpt2 else ["q_proj", "v_proj"]
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, target_modules=targets, fan_in_fan_out=is_gpt2)
    return peft.get_peft_model(model, config).train()


def fetched_bytes() -> int:
    """How much this process has read from storage rather than from the page cache."""
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[fields.index("read_bytes:") + 1])


def evict(directory: Path) -> None:
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.fsync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def direct_reads(model: Any, size: int, passes: int, path: Path) -> Variant:
    """Reads `size` bytes of the model's weights from one file, so many times, and nothing else."""
    with path.open("wb") as file:
        for parameter in model.parameters():
            file.write(parameter.detach().view(torch.uint8).numpy())
        file.flush()
        os.fsync(file)
    buffer = memoryview(mmap.mmap(-1, READ_SIZE))
    size += -size % mmap.PAGESIZE

    def run() -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        for offset in [*range(0, size, READ_SIZE)] * passes:
            os.preadv(descriptor, [buffer[: size - offset]], offset)
        os.close(descriptor)

    return Variant(run)


def pinned_copies(size: int, passes: int, device: torch.device) -> Variant:
    """What direct_reads() is to the CPU."""
    host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(host, device=device)
    return Variant(lambda: [target.copy_(host, non_blocking=True) for _ in range(passes)])


def peers_on_a_gpu(model: Any, work: Work, batch: Any) -> dict[str, Variant]:
    on_host = copy.deepcopy(model).cpu()
    peers = {
        "accelerate": work(accelerate.cpu_offload(copy.deepcopy(on_host), batch.device), batch)
    }
    if importlib.util.find_spec("diffusers"):
        hooks = importlib.import_module("diffusers.hooks")
        hooks.apply_group_offloading(
            on_host, batch.device, offload_type="leaf_level", use_stream=True
        )
        peers["diffusers"] = work(on_host, batch)
    return peers


def accelerated(model: Any, work: Work, batch: Any, directory: Path) -> Variant:
    """The work under disk_offload, after a first run that proves its files are cold."""
    offloaded = accelerate.disk_offload(copy.deepcopy(model), directory, torch.device("cpu"))
    variant = Variant(work(offloaded, batch).run, lambda: evict(directory))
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


def decode(model: Any, batch: Any) -> Variant:
    """Generates as many tokens as the batch has, after the first eight of those."""
    prompt, tokens = batch[:, :8], batch.shape[1]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
    return Variant(
        lambda: model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    )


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
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            samples[name].append(time.perf_counter() - start)
    return samples


def operator_overhead(device: torch.device, directory: Path) -> dict[str, float]:
    """The host's microseconds for a small product with a weight that is paged and resident."""
    plain = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(256)))
    offloaded = copy.deepcopy(plain.to(device).requires_grad_(False))
    # With this setting a weight that needs a gradient is paged, even though all of them fit.
    offloaded.requires_grad_(True)
    options: dict[str, Any] = {"device": device, "spill_dir": directory, "trainable": "home"}
    x = torch.ones(1, 64, device=device)

    def products(model: Any) -> Variant:
        weights = [layer.weight for layer in model] * 8
        return Variant(torch.no_grad()(lambda: [torch.mm(x, weight) for weight in weights]))

    # Before offload(), so that it does not pay for passing through the pager's kernel either.
    alone = statistics.median(take_turns({"": products(plain)}, 51)[""])
    with tidegate.torch.offload(offloaded, "64MiB", **options):
        samples = take_turns({"not paged": products(plain), "paged": products(offloaded)}, 51)
    seconds = {"plain": alone, **{name: statistics.median(s) for name, s in samples.items()}}
    return {name: total * 1e6 / (256 * 8) for name, total in seconds.items()}


def measure(name: str, options: argparse.Namespace, directory: Path) -> Result:
    row, device = ROWS[name], options.device
    rounds = options.rounds or row.rounds
    model, offloaded = build(row, options, directory), build(row, options, directory)
    budget = int(size_of(model) * row.budget)
    batch = torch.randint(model.config.vocab_size, (1, row.tokens), device=device)
    if row.work == "train":
        model, offloaded = with_adapters(model), with_adapters(offloaded)
    handle = tidegate.torch.offload(offloaded, budget, device=device, spill_dir=directory)
    work = {"decode": decode, "forward": forward, "train": training_step}[row.work]
    variants = {"resident": work(model, batch), "tidegate": work(offloaded, batch)}

    # The first pass learns the order and the second lays the plan out.
    if not torch.equal(variants["resident"].run(), variants["tidegate"].run()):
        sys.exit(f"{name}: the offloaded model's result differs from the resident one's")
    variants["tidegate"].run()
    if row.work != "train" and row.budget < 1:
        # Only a pass that follows the plan tells how many bytes the plan reads.
        loaded = -handle.stats()["loaded_bytes"]
        variants["tidegate"].run()
        loaded += handle.stats()["loaded_bytes"]
        # A plan that reads a weight twice earns no more time for it.
        passes = row.tokens if row.work == "decode" else 1
        size = min(loaded // passes, size_of(model))
        if device.type == "cpu":
            variants["accelerate"] = accelerated(model, work, batch, directory / name)
            variants["read"] = direct_reads(model, size, passes, directory / "weights")
        else:
            variants |= peers_on_a_gpu(model, work, batch)
            variants["read"] = pinned_copies(size, passes, device)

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
        budget=budget,
        peak_device_bytes=int(after["peak_device_bytes"]),
        per_pass={key: (after[key] - before[key]) / rounds for key in counters},
    )


def print_table(results: list[Result]) -> None:
    variants = ("resident", "read", "tidegate", "accelerate", "diffusers")
    table = [["", *variants, "ratio", "accelerate/resident", "loaded", "waited"]]
    for result in results:
        seconds = result.seconds
        theirs = seconds.get("accelerate")
        table.append(
            [
                result.row,
                *(f"{seconds[name]:.3f} s" if name in seconds else "-" for name in variants),
                f"{result.ratio:.3f}",
                f"{theirs / seconds['resident']:.2f}" if theirs else "-",
                f"{result.per_pass['loaded_bytes'] / MIB:.0f} MiB",
                f"{result.per_pass['waited_seconds']:.3f} s",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("  ".join(cell.rjust(width) for cell, width in zip(line, widths, strict=True)))
    print("The ratio is Tidegate's time over the larger of the resident time and the read time.")
    print("The read time is for plain transfers of as many bytes as Tidegate loads in a pass.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", nargs="+", choices=[*ROWS, "operator"], default=["operator", *ROWS]
    )
    parser.add_argument("--device", type=torch.device, default="cpu")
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
    if "qlora-512" in arguments.rows and not importlib.util.find_spec("bitsandbytes"):
        print("qlora-512 is left out: it needs bitsandbytes", file=sys.stderr)
        arguments.rows.remove("qlora-512")
    overhead = None
    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=arguments.directory) as scratch:
        try:
            if "operator" in arguments.rows:
                overhead = operator_overhead(arguments.device, Path(scratch))
            results = [measure(r, arguments, Path(scratch)) for r in arguments.rows if r in ROWS]
        except tidegate.BudgetError as error:
            parser.error(f"{error} Give more --layers or a smaller --vocabulary")

    setting = {
        "device": str(arguments.device),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "accelerate": accelerate.__version__,
    }
    if arguments.json:
        rows = [asdict(result) for result in results]
        print(json.dumps({**setting, "operator_microseconds": overhead, "rows": rows}, indent=2))
        return
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    if overhead:
        print("One operator:", ", ".join(f"{name} {us:.2f} µs" for name, us in overhead.items()))
    if results:
        print_table(results)


if __name__ == "__main__":
    main()
