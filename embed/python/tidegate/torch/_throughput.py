"""Times a PyTorch model's training steps: eager, compiled and offloaded."""

import contextlib
import copy
import dataclasses
import gc
import json
import os
import platform
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import tidegate.torch
from tidegate import _abi, _c
from tidegate.torch import _batches, _harness
from tidegate.torch._adamw import AdamW
from tidegate.torch._groups import parameter_groups

_VARIANTS = "eager", "compiled", "offloaded"


def _own_loss(model: nn.Module, batch: Any) -> torch.Tensor:
    output = model(**batch) if isinstance(batch, Mapping) else None
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError(
            "model(**batch) gives no loss. Put labels in the batch, or give a function as "
            "loss=lambda model, batch: ..."
        )
    return loss


def _compilations() -> dict[str, int]:
    from torch._dynamo.utils import counters  # It takes seconds to import.

    return {
        "compiled_frames": counters["frames"]["total"],
        "compiled_graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(counters["graph_break"].values()),
    }


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device, loader: object) -> Iterator[None]:
    """Afterwards, the caller's random numbers go on from where they were."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        restore.callback(random.setstate, random.getstate())
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            restore.callback(numpy.random.set_state, numpy.random.get_state())
            numpy.random.seed(seed % (1 << 32))
        for holder in loader, getattr(loader, "sampler", None):
            if isinstance(own := getattr(holder, "generator", None), torch.Generator):
                restore.callback(own.set_state, own.get_state())
        yield


@dataclasses.dataclass
class _Training:
    """The steps of one variant at a time."""

    make_model: Callable[[], nn.Module]
    loader: Iterable[Any] | Callable[[int], Iterable[Any]]
    loss: Callable[[nn.Module, Any], torch.Tensor]
    make_optimizer: Callable[[nn.Module], torch.optim.Optimizer]
    device: torch.device
    seed: int
    compile_options: Mapping[str, Any]
    offload_options: Mapping[str, Any]

    def start(self, variant: str, batch_size: int) -> None:
        self._cleanup = contextlib.ExitStack()
        self._offloaded: Any = None
        self._running: tuple[nn.Module, torch.optim.Optimizer, Iterator[Any]] | None = None
        self._compiled = variant == "compiled"
        self._cleanup.enter_context(_seeded(self.seed, self.device, self.loader))
        self._cleanup.enter_context(torch.enable_grad())
        loader = self.loader if isinstance(self.loader, Iterable) else self.loader(batch_size)
        model = self.make_model().train()
        if variant == "offloaded":
            self._offloaded = tidegate.torch.offload(
                model, device=self.device, **self.offload_options
            )
            self._cleanup.callback(self._offloaded.remove)
        else:
            model.to(self.device)
        optimizer = self.make_optimizer(model)
        if self._compiled:
            # Or one batch size would inherit the graphs and dynamic shapes of another.
            torch.compiler.reset()
            self._cleanup.callback(torch.compiler.reset)
            compiled: Any = torch.compile(model, **self.compile_options)
            model = compiled
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            torch.cuda.synchronize(self.device)
        self._running = model, optimizer, _batches.repeat(loader, self.seed)

    def step(self) -> tuple[_abi.tg_batch_summary, float, dict[str, float]]:
        assert self._running is not None
        model, optimizer, batches = self._running
        asked = time.perf_counter()
        batch = next(batches)
        waited = time.perf_counter() - asked
        summary = _batches.summary(batch)
        before = _compilations() if self._compiled else {}
        optimizer.zero_grad()
        loss = self.loss(model, _batches.moved(batch, self.device))
        loss.backward()
        optimizer.step()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        counters = {"loss": float(loss.detach())}
        if isinstance(optimizer, AdamW) and optimizer.grad_norm is not None:
            counters["grad_norm"] = optimizer.grad_norm
        if self._compiled:
            counters.update({name: now - before[name] for name, now in _compilations().items()})
        return summary, waited, counters

    def stop(self) -> tuple[int, int]:
        with self._cleanup:
            peaks = self._peaks() if self._running else (0, 0)
            self._running = self._offloaded = None
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        return peaks

    def _peaks(self) -> tuple[int, int]:
        allocated = reserved = 0
        if self.device.type == "cuda":
            allocated = torch.cuda.max_memory_allocated(self.device)
            reserved = torch.cuda.max_memory_reserved(self.device)
        # Offloaded weights are in a pool of their own.
        weights = self._offloaded.stats()["peak_device_bytes"] if self._offloaded else 0
        return allocated + weights, reserved + weights


def _device(given: str | torch.device | None) -> torch.device:
    device = torch.device(given or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ValueError(
            f"cannot measure on {device}: only on the CPU, or a GPU that PyTorch finds"
        )
    current = torch.cuda.current_device()
    return torch.device("cuda", current if device.index is None else device.index)


def measure_throughput(
    model: nn.Module | Callable[[], nn.Module],
    loader: Iterable[Any] | Callable[[int], Iterable[Any]],
    output: str | os.PathLike[str],
    *,
    batch_sizes: Sequence[int] | None = None,
    variants: Sequence[str] | None = None,
    budget: int | float | str | None = None,
    loss: Callable[[nn.Module, Any], torch.Tensor] | None = None,
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] | None = None,
    warmup: int = 32,
    steps: int = 128,
    seed: int = 0,
    device: str | torch.device | None = None,
    compile_options: Mapping[str, Any] | None = None,
    offload_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Times training steps, writes report.json in the fresh folder `output`, and returns it.

    Each variant trains a copy of `model`, or a new one if that is a function. `loader` is a
    DataLoader, or a function that makes one for each of `batch_sizes`. The variants are "eager",
    "compiled" and, with a `budget`, "offloaded". Running out of memory is a result.
    """
    if variants is None:
        variants = [name for name in _VARIANTS if name != "offloaded" or budget is not None]
    if any(name not in _VARIANTS for name in variants):
        raise ValueError(f"variants is {variants!r}, but must list some of {', '.join(_VARIANTS)}")
    offload_options = dict(offload_options or {})
    if "offloaded" in variants:
        if budget is None:
            raise ValueError('the variant "offloaded" needs a budget')
        offload_options["budget"] = _c.size("budget", budget)
    if isinstance(loader, Iterator):
        raise TypeError("loader is an iterator, which one variant would use up. Give a function.")
    if isinstance(loader, Iterable):
        own_size = getattr(loader, "batch_size", None)
        batch_sizes = [own_size] if batch_sizes is None and own_size else batch_sizes
        if batch_sizes and (len(batch_sizes) > 1 or own_size not in (None, batch_sizes[0])):
            raise ValueError("for other batch sizes, give a function that makes a loader for each")
    if not batch_sizes:
        raise ValueError("batch_sizes is needed, unless the loader has a batch_size")
    training = _Training(
        (lambda: copy.deepcopy(model)) if isinstance(model, nn.Module) else model,
        loader,
        loss or _own_loss,
        optimizer or (lambda trained: AdamW(parameter_groups(trained, 0.01), lr=1e-5)),
        _device(device),
        seed,
        compile_options or {},
        offload_options,
    )
    # The loss or the loader may change the working directory.
    folder = Path(output).absolute() if os.fspath(output) else output
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    _harness.run(
        training, folder, variants, batch_sizes, warmup, steps, str(training.device), versions
    )
    report: dict[str, Any] = json.loads(Path(folder, "report.json").read_bytes())
    for result in report["results"]:
        measured = [step["counters"] for step in result["steps"][warmup:]]
        # With fullgraph=True, Dynamo counts no frames.
        late = sum(bool(c.get("compiled_frames") or c.get("compiled_graphs")) for c in measured)
        if late:
            warnings.warn(
                f"at batch size {result['batch_size']}, torch.compile compiled in {late} of the "
                f"{steps} measured steps, and that time counts against it",
                stacklevel=2,
            )
    return report
