"""Fine-tunes a Hugging Face language model with LoRA, without ever loading it whole:

    python lora.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt --budget 512MiB --output adapter

The frozen weights stream from the checkpoint's files, which never change. The
adapters stay on the device. It needs transformers and peft.
"""

import argparse
from pathlib import Path

import peft
import tidegate.torch
import torch
import transformers

parser = argparse.ArgumentParser(description="Fine-tunes a model with LoRA, within a budget.")
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("text", type=Path, help="what to train on, in UTF-8")
parser.add_argument("--budget", default="512MiB")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=128, help="in each step")
parser.add_argument("--output", default="adapter", help="the directory for the result")
arguments = parser.parse_args()

tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
text = tokenizer(arguments.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids
if text.shape[1] < arguments.tokens:
    parser.error(f"{arguments.text} has only {text.shape[1]} tokens. Lower --tokens")

model = tidegate.torch.from_pretrained(
    transformers.AutoModelForCausalLM, arguments.model, budget=arguments.budget
)
model.gradient_checkpointing_enable()  # Unlike a total, a budget does not cover activations.

torch.manual_seed(0)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
model = peft.get_peft_model(model, lora)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

model.train()
for step in range(arguments.steps):
    start = int(torch.randint(text.shape[1] - arguments.tokens + 1, ()))
    batch = text[:, start : start + arguments.tokens]
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")

model.save_pretrained(arguments.output)
peak = tidegate.torch.handle_of(model).stats()["peak_device_bytes"] / 2**20
print(f"at most {peak:.1f} MiB of weights on the device; the adapter is in {arguments.output}")
