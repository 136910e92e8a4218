"""Fine-tunes all of a language model with transformers' Trainer, within one total:

python trainer.py HuggingFaceTB/SmolLM2-135M-Instruct text.txt --total 640MiB --output tuned

The total covers the weights, the activations, the gradients and the optimizer's state.
"""

import argparse
from pathlib import Path

import tidegate.torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description="Fine-tunes a model with Trainer, within a total.")
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("text", type=Path, help="what to train on, in UTF-8")
parser.add_argument("--total", help="by default, what the device has free")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--tokens", type=int, default=128, help="in each step")
parser.add_argument("--output", default="tuned", help="the folder for the result")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
text = tokenizer(arguments.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
rows = [{"input_ids": row, "labels": row} for row in text.split(arguments.tokens)]

model = tidegate.torch.from_pretrained(
    AutoModelForCausalLM, arguments.model, total_budget=arguments.total
)
settings = TrainingArguments(
    arguments.output,
    per_device_train_batch_size=1,
    max_steps=arguments.steps,
    logging_steps=1,
    save_strategy="no",
)
trainer = Trainer(model, settings, train_dataset=rows)
trainer.train()
trainer.save_model()
peak = tidegate.torch.handle_of(model).stats()["peak_device_bytes"] / 2**20
print(f"at most {peak:.1f} MiB on the device; the model is in {arguments.output}")
