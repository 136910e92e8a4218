"""Asks a language model a question, without ever loading it whole:

python chat.py HuggingFaceTB/SmolLM2-135M-Instruct "Why are there tides?" --budget 64MiB

With --nf4 it is quantised while it loads, which needs bitsandbytes.
"""

import argparse

import tidegate.torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

parser = argparse.ArgumentParser(description="Asks a language model a question.")
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("question")
parser.add_argument("--budget", default="64MiB")
parser.add_argument("--nf4", action="store_true", help="quantise the model to 4 bits")
arguments = parser.parse_args()

nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if arguments.nf4 else None
model = tidegate.torch.from_pretrained(
    AutoModelForCausalLM, arguments.model, budget=arguments.budget, quantization_config=nf4
)

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
chat = [{"role": "user", "content": arguments.question}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs.to(model.device), max_new_tokens=32)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
peak = tidegate.torch.handle_of(model).stats()["peak_device_bytes"] / 2**20
print(f"at most {peak:.1f} MiB of weights on the device")
