"""Completes several prompts at once, from threads that share one model and one budget:

python serve.py openai-community/gpt2 "The tide" "The moon" "A harbour" --budget 192MiB
"""

import argparse
from concurrent.futures import ThreadPoolExecutor

import tidegate.torch
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description="Completes prompts from several threads.")
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("prompts", nargs="+")
parser.add_argument("--budget", default="192MiB")
parser.add_argument("--threads", type=int, default=4)
arguments = parser.parse_args()

model = tidegate.torch.from_pretrained(
    AutoModelForCausalLM, arguments.model, budget=arguments.budget
)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
requests = [tokenizer(prompt, return_tensors="pt").to(model.device) for prompt in arguments.prompts]

with ThreadPoolExecutor(arguments.threads) as threads:
    for output in threads.map(lambda inputs: model.generate(**inputs, max_new_tokens=16), requests):
        print(tokenizer.decode(output[0]))
peak = tidegate.torch.handle_of(model).stats()["peak_device_bytes"] / 2**20
print(f"at most {peak:.1f} MiB of weights on the device")
