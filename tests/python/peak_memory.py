"""Runs a checkpoint through a meta-built Llama, in a process of its own, for test_memory.py.

Usage: peak_memory.py FOLDER BUDGET. Leaves its results in FOLDER/results.pt.
"""

import re
import sys
from pathlib import Path

import accelerate
import steps
import tidegate.torch
import torch
import transformers
import zoo


def peak_resident_bytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def train_adapters(model):
    model = zoo.with_checkpointing(zoo.with_lora(model), "non_reentrant")
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    losses = []
    for step in range(2):
        losses.append(steps.backward(model, step))
        optimizer.step()
        optimizer.zero_grad()
    return losses


def main(folder, budget):
    train_adapters(zoo.llama())  # Pages in PyTorch's own code, which is not what we measure.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present.
    start = peak_resident_bytes()

    with accelerate.init_empty_weights(include_buffers=False):
        model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(folder))
    model.requires_grad_(False)
    tidegate.torch.offload(model, budget=budget, device="cpu", checkpoint=folder, spill_dir=folder)
    results = {"logits": steps.evaluate(model), "inference": peak_resident_bytes() - start}
    results |= {"losses": train_adapters(model), "training": peak_resident_bytes() - start}
    steps.weights(model)
    results["loaded_whole"] = peak_resident_bytes() - start
    torch.save(results, folder / "results.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
