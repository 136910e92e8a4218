"""Chats with SmolLM2-135M-Instruct in the least memory, beside Accelerate's disk offload.

No file is in the page cache. It downloads 270 MB, and needs transformers and accelerate.
"""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import tidegate.torch
import transformers
from contest import positive
from generation import MIB, Outcome, Task, run

QUESTION = [{"role": "user", "content": "Why are there two high tides a day?"}]


def smallest_budget(folder: Path) -> int:
    try:
        tidegate.torch.from_pretrained(
            transformers.AutoModelForCausalLM, folder, budget=1, device="cpu"
        )
    except tidegate.BudgetError as error:
        assert error.smallest_budget is not None
        return error.smallest_budget
    sys.exit("a budget of one byte was not refused")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=24)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    options = parser.parse_args()

    patterns = ["*.json", "*.txt", "*.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(options.model, allow_patterns=patterns))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    task = Task("plain", folder, 0, prompt, options.tokens + 1, options.directory)
    plain, budget = run(task), smallest_budget(folder)
    ours: list[Outcome] = []
    theirs: list[Outcome] = []
    for _ in range(options.rounds):
        ours.append(run(replace(task, library="Tidegate", budget=budget)))
        theirs.append(run(replace(task, library="Accelerate")))
    if any(outcome.logits != plain.logits for outcome in ours):
        sys.exit("the offloaded model's logits differ from the plain one's")

    print(f"{options.model}, {options.tokens} tokens, medians of {options.rounds}")
    print(f"Tidegate's smallest budget is {budget / MIB:.0f} MiB")
    print(f"{'':28}{'Tidegate':>12}{'Accelerate':>12}{'ratio':>8}")
    for measure, figure in {
        "growth of VmHWM, MiB": lambda outcome: outcome.growth / MIB,
        "tokens a second": lambda outcome: outcome.tokens_per_second,
        "MiB read for a token": lambda outcome: statistics.mean(outcome.read_bytes) / MIB,
    }.items():
        our, their = (statistics.median(map(figure, side)) for side in (ours, theirs))
        print(f"{measure:28}{our:12.1f}{their:12.1f}{our / their:8.2f}")


if __name__ == "__main__":
    main()
