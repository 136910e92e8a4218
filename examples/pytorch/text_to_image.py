"""Draws an image with a diffusers pipeline whose components share one budget:

python text_to_image.py stable-diffusion-v1-5/stable-diffusion-v1-5 "a harbour" --budget 1GiB
"""

import argparse

import tidegate.torch
import torch
from diffusers import DiffusionPipeline

parser = argparse.ArgumentParser(description="Draws an image, within a budget.")
parser.add_argument("pipeline", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("prompt")
parser.add_argument("--budget", default="1GiB")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="image.png")
arguments = parser.parse_args()

pipeline = tidegate.torch.from_pretrained(
    DiffusionPipeline, arguments.pipeline, budget=arguments.budget
)
generator = torch.Generator().manual_seed(0)
result = pipeline(arguments.prompt, num_inference_steps=arguments.steps, generator=generator)
result.images[0].save(arguments.output)
peak = tidegate.torch.handle_of(pipeline).stats()["peak_device_bytes"] / 2**20
print(f"at most {peak:.1f} MiB of weights on the device; the image is {arguments.output}")
