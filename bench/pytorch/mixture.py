"""Generates from a Mixtral in a quarter of its size, beside Accelerate's disk offload.

Each token is routed to 2 of 32 experts. The weights are random and the tokens are sampled, so the
routes do not settle as they would in a loop of one token. No file is in the page cache. It needs
transformers, accelerate, 4 GB of memory and 4 GB of disk.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from contest import positive
from generation import MIB, Task, run

EXPERTS, ROUTED = 32, 2


def save_model(folder: Path, layers: int) -> tuple[int, int]:
    """Returns the model's size, and that of the experts that one token is routed to."""
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=8192,
        hidden_size=512,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_local_experts=EXPERTS,
        num_experts_per_tok=ROUTED,
        pad_token_id=0,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # With small embeddings all tokens would take the same routes, and the cache would serve them.
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=4)
    model.save_pretrained(folder)
    sizes = {name: parameter.nbytes for name, parameter in model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return sum(sizes.values()), experts * ROUTED // EXPERTS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=positive, default=8, help="each adds 145 MiB")
    parser.add_argument("--tokens", type=positive, default=48)
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=options.directory) as folder:
        size, routed = save_model(Path(folder), options.layers)
        prompt = list(range(3, 19))
        task = Task(
            "plain", Path(folder), size // 4, prompt, options.tokens + 1, options.directory, 1.0
        )
        plain = run(task)
        ours = run(replace(task, library="Tidegate"))
        theirs = run(replace(task, library="Accelerate"))
    if ours.logits != plain.logits:
        sys.exit("the offloaded model's logits differ from the plain one's")

    print(f"{size / MIB:.0f} MiB in {task.budget / MIB:.0f} MiB, {options.tokens} tokens")
    print(f"{'':28}{'Tidegate':>12}{'Accelerate':>12}{'ratio':>8}")
    for measure, (our, their) in {
        "tokens a second": [side.tokens_per_second for side in (ours, theirs)],
        "MiB read for a token": [statistics.mean(side.read_bytes) / MIB for side in (ours, theirs)],
        "growth of VmHWM, MiB": [side.growth / MIB for side in (ours, theirs)],
    }.items():
        print(f"{measure:28}{our:12.1f}{their:12.1f}{our / their:8.2f}")
    dense = sum(unit["bytes"] for unit in ours.plan["units"] if not unit["resident"])
    mean, most = statistics.mean(ours.loaded_bytes), max(ours.loaded_bytes)
    print(
        f"A token is routed to {routed / MIB:.1f} MiB of experts, and {dense / MIB:.1f} MiB of "
        f"dense weights stream.\nTidegate loads {mean / (routed + dense):.2f} times their sum for "
        f"the mean token, and {most / (routed + dense):.2f} times for the worst."
    )


if __name__ == "__main__":
    main()
