"""Times one generation from a folder whose files are not cached, in a process of its own.

mixture.py and chat_memory.py run it for Tidegate, Accelerate's disk offload and the plain model.
"""

import hashlib
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import cold

MIB = 1 << 20
# The least memory for a Llama with a tied head. Accelerate needs all of the table for each token.
_LAYERS_ON_DISK = {
    "model.layers": "disk",
    **dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu"),
}


@dataclass(frozen=True)
class Task:
    library: Literal["Tidegate", "Accelerate", "plain"]
    folder: Path
    #: For the weights. With 0, Accelerate gets the least that it can run in.
    budget: int
    prompt: list[int]
    tokens: int
    #: On a disk, for spill and offload files.
    scratch: Path
    #: With 0 the likeliest token is taken. Otherwise tokens are sampled, from a fixed seed.
    temperature: float = 0


@dataclass
class Outcome:
    #: Of VmHWM, from after the imports until after the last token.
    growth: int = 0
    #: Each has an entry for every token but the first, which the prompt's pass gives.
    seconds: list[float] = field(default_factory=list)
    read_bytes: list[int] = field(default_factory=list)
    loaded_bytes: list[int] = field(default_factory=list)
    #: A digest of each token's logits.
    logits: list[str] = field(default_factory=list)
    #: Tidegate's.
    plan: dict[str, Any] = field(default_factory=dict)

    @property
    def tokens_per_second(self) -> float:
        return len(self.seconds) / sum(self.seconds)


def _load(task: Task, scratch: Path) -> Any:
    import tidegate.torch
    from transformers import AutoModelForCausalLM as Model

    if task.library == "plain":
        return Model.from_pretrained(task.folder)
    if task.library == "Accelerate":
        placement: dict[str, Any] = {"device_map": _LAYERS_ON_DISK}
        if task.budget:
            placement = {"device_map": "auto", "max_memory": {"cpu": task.budget}}
        return Model.from_pretrained(task.folder, offload_folder=scratch, **placement)
    return tidegate.torch.from_pretrained(
        Model, task.folder, budget=task.budget, device="cpu", spill_dir=scratch
    )


def _run(task: Task, scratch: Path) -> Outcome:
    import accelerate  # noqa: F401
    import tidegate.torch
    import torch
    import transformers

    cold.quieten()
    # The model's own code is imported lazily, and is no part of what is measured.
    getattr(transformers, transformers.AutoConfig.from_pretrained(task.folder).architectures[0])
    cold.evict(task.folder)
    start = cold.reset_peak()
    model = _load(task, scratch)
    handle = tidegate.torch.handle_of(model) if task.library == "Tidegate" else None
    outcome = Outcome()
    last: list[Any] = []

    def counters() -> list[Any]:
        loaded = handle.stats()["loaded_bytes"] if handle else 0
        return [time.perf_counter(), cold.figure("io", "read_bytes"), loaded]

    def between_tokens(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        figures: list[list[Any]] = [outcome.seconds, outcome.read_bytes, outcome.loaded_bytes]
        for samples, now, before in zip(figures, counters(), last, strict=False):
            samples.append(now - before)
        outcome.logits.append(hashlib.sha256(logits.numpy().tobytes()).hexdigest())
        # Otherwise the page cache would hold the model, in memory that no budget counts.
        cold.evict(task.folder, scratch)
        last[:] = counters()
        return logits

    sampling = {"temperature": task.temperature, "top_k": 0} if task.temperature else {}
    prompt = torch.tensor([task.prompt])
    torch.manual_seed(0)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=task.tokens,
        max_new_tokens=task.tokens,
        logits_processor=[between_tokens],
        do_sample=bool(sampling),
        **sampling,
    )
    outcome.growth = cold.peak() - start
    outcome.plan = handle.plan() if handle else {}
    return outcome


def run(task: Task) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="tidegate-bench.", dir=task.scratch) as scratch:
        return cold.in_new_process(_run, task, Path(scratch))
