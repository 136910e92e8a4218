"""Measures from_pretrained(): its time with no conversion, and its peak with one.

The model has the shape of GPT-2 355M, which is 1.4 GB, and random weights. Each load runs in a new
process, with no file in the page cache. It needs transformers, bitsandbytes and 3 GB of disk.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import cold
from contest import MIB, positive

BUDGET = 256 * MIB


def save(folder: Path) -> tuple[int, int]:
    """Returns the size of the model, and that of its largest tensor."""
    import transformers

    cold.quieten()
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=24, n_head=16, n_embd=1024)
    )
    model.save_pretrained(folder)
    sizes = [parameter.nbytes for parameter in model.parameters()]
    return sum(sizes), max(sizes)


def load(folder: Path, how: str, warm: bool) -> tuple[float, int]:
    """The seconds, and the growth of VmHWM. A `warm` process has loaded a model in that way."""
    import tidegate.torch
    import torch
    import transformers
    from transformers import AutoModelForCausalLM as Model

    options: dict[str, Any] = {}
    if how == "bf16":
        options["dtype"] = torch.bfloat16
    elif how == "nf4":
        # Libraries that are imported are no part of the model.
        import bitsandbytes  # noqa: F401

        nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        options |= {"quantization_config": nf4, "device_map": "cpu"}

    def once() -> object:
        if how == "meta":
            with torch.device("meta"):
                return Model.from_config(transformers.AutoConfig.from_pretrained(folder))
        if how == "plain":
            return Model.from_pretrained(folder)
        return tidegate.torch.from_pretrained(
            Model, folder, budget=BUDGET, device="cpu", spill_dir=folder, **options
        )

    cold.quieten()
    if warm:
        once()
    elif options:
        transformers.GPT2LMHeadModel  # noqa: B018  It is imported lazily.
    cold.evict(folder)
    before, start = cold.reset_peak(), time.perf_counter()
    model = once()
    seconds = time.perf_counter() - start
    del model
    return seconds, cold.peak() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=options.directory) as name:
        folder = Path(name)
        size, largest = cold.in_new_process(save, folder)
        print(f"{size / MIB:.0f} MiB in a budget of {BUDGET // MIB}, medians of {options.rounds}")
        print(f"{'seconds':24}{'meta device':>14}{'library':>10}{'Tidegate':>10}{'over meta':>11}")
        for label, warm in ("a program's first load", False), ("a later load", True):
            rounds = [
                [cold.in_new_process(load, folder, how, warm)[0] for how in ("meta", "plain", "")]
                for _ in range(options.rounds)
            ]
            meta, plain, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{label:24}{meta:14.3f}{plain:10.3f}{ours:10.3f}{ours / meta:11.2f}")
        limit = BUDGET + 2 * largest + 64 * MIB
        print(f"The budget, the largest tensor twice and 64 MiB are {limit / MIB:.0f} MiB")
        for how in "bf16", "nf4":
            seconds, growth = cold.in_new_process(load, folder, how, False)
            print(f"{how}: {seconds:.1f} s, {growth / MIB:.0f} MiB, {growth / limit:.2f} of that")


if __name__ == "__main__":
    main()
