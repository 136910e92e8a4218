"""Draws an image in a third of a pipeline's size, beside diffusers' group offloading to disk.

The pipeline is Stable Diffusion 1.5 with a narrower UNet and random weights. Each variant runs in
a new process on the CPU, and no step finds a file in the page cache. It needs diffusers,
transformers and 5 GB of disk.
"""

import argparse
import hashlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import cold
from contest import MIB, positive

VARIANTS = "Tidegate", "block_level", "leaf_level", "plain"


class Outcome(NamedTuple):
    seconds: float
    #: The growth of VmHWM from before loading: with the loading, and while the image is drawn.
    growth: int
    growth_drawing: int
    digest: str


def save(folder: Path) -> int:
    import diffusers
    import tokenizers
    import transformers

    cold.quieten()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"tide": 0}, "tide"))
    text = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    models = {
        "text_encoder": transformers.CLIPTextModel(text),
        "unet": diffusers.UNet2DConditionModel(
            sample_size=32, block_out_channels=(192, 384, 768, 768), cross_attention_dim=768
        ),
        "vae": diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
        ),
    }
    diffusers.StableDiffusionPipeline(
        **models,
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="tide", model_max_length=77
        ),
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return sum(p.nbytes for model in models.values() for p in model.parameters())


def draw(variant: str, folder: Path, scratch: Path, budget: int, steps: int) -> Outcome:
    import diffusers
    import tidegate.torch
    import torch
    from diffusers import StableDiffusionPipeline as Pipeline

    cold.quieten()
    diffusers.utils.logging.disable_progress_bar()
    cold.evict(folder)
    before = cold.reset_peak()
    if variant == "Tidegate":
        options: dict[str, Any] = {"budget": budget, "device": "cpu", "spill_dir": scratch}
        pipeline = tidegate.torch.from_pretrained(Pipeline, folder, **options)
    else:
        pipeline = Pipeline.from_pretrained(folder)
    if variant.endswith("_level"):
        cpu = torch.device("cpu")
        blocks = 1 if variant == "block_level" else None
        pipeline.enable_group_offload(cpu, cpu, variant, blocks, offload_to_disk_path=str(scratch))
    pipeline.set_progress_bar_config(disable=True)
    untimed = [0.0]

    def evict(*arguments: Any) -> Any:
        """Otherwise the page cache would hold the model, in memory that no budget counts."""
        start = time.perf_counter()
        cold.evict(folder, scratch)
        untimed[0] += time.perf_counter() - start
        return arguments[-1]

    cold.evict(folder, scratch)
    loading, _, start = cold.peak(), cold.reset_peak(), time.perf_counter()
    image = pipeline(
        "tide",
        num_inference_steps=steps,
        generator=torch.Generator().manual_seed(0),
        callback_on_step_end=evict,
        output_type="np",
    ).images
    seconds, drawing = time.perf_counter() - start - untimed[0], cold.peak()
    digest = hashlib.sha256(image.tobytes()).hexdigest()
    return Outcome(seconds, max(loading, drawing) - before, drawing - before, digest)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=8)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--directory", type=Path, default="/var/tmp", help="on the disk to test")
    options = parser.parse_args()
    outcomes: dict[str, list[Outcome]] = {variant: [] for variant in VARIANTS}
    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=options.directory) as name:
        folder = Path(name, "pipeline")
        size = cold.in_new_process(save, folder)
        for variant in VARIANTS * options.rounds:
            with tempfile.TemporaryDirectory(dir=name) as scratch:
                arguments = variant, folder, Path(scratch), size // 3, options.steps
                outcomes[variant].append(cold.in_new_process(draw, *arguments))
    if outcomes["Tidegate"][0].digest != outcomes["plain"][0].digest:
        sys.exit("the offloaded pipeline's image differs from the plain one's")

    print(f"{size / MIB:.0f} MiB in {size / 3 / MIB:.0f}, {options.steps} steps at 256 by 256")
    print(f"{'':14}{'seconds':>10}{'ours over':>11}{'peak, MiB':>11}{'drawing':>10}")
    medians = {
        variant: [statistics.median(column) for column in zip(*(r[:3] for r in runs), strict=True)]
        for variant, runs in outcomes.items()
    }
    for variant, (seconds, growth, drawing) in medians.items():
        ratio = medians["Tidegate"][0] / seconds
        print(f"{variant:14}{seconds:10.1f}{ratio:11.2f}{growth / MIB:11.0f}{drawing / MIB:10.0f}")


if __name__ == "__main__":
    main()
