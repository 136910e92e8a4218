"""An offloaded model, from the moment that its weights are in place until they are put back."""

import math
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn

from tidegate import _abi, _c
from tidegate._offloader import Verdict
from tidegate._tracer import Traced
from tidegate.torch._budget import Division
from tidegate.torch._calls import Calls, to_device
from tidegate.torch._homes import Homes, available_memory, home_of
from tidegate.torch._memory import CPU
from tidegate.torch._patches import Patches
from tidegate.torch._placement import copy_out, move
from tidegate.torch._streamer import Streamer
from tidegate.torch._survey import Storage, Weight, entry_points, find_storages, own_tensors


def _with_weights_at_home(verdict: Verdict, division: Division) -> Verdict:
    """What an optimizer reads and writes at home takes no lease, so nothing measures it."""
    mib = math.ceil(sum(s.size for s in division.kept + division.streamed) / (1 << 20))
    return verdict._replace(
        verdict=f"{verdict.verdict} That leaves out gradients and the optimizer, which are slower "
        f'while trainable weights live at home. With trainable="auto", a budget of {mib} MiB '
        "keeps everything on the device.",
        suggested_budget_bytes=mib << 20,
    )


class Handle(Traced):
    """What `offload()` returns. The model stays offloaded without it.

    As a context manager it calls `remove()` at the end.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        budget: int,
        division: Division,
        origins: dict[Weight, torch.device],
        loaded: Container[Weight],
        homes: Homes,
        streamer: Streamer | None,
        tracer: _c.Handle | None,
    ) -> None:
        super().__init__(tracer)
        self._model = model
        self._device = device
        self._budget = budget
        self._division = division
        # By id, with the tensor, which keeps that id.
        self._origins = {id(w.tensor): (w.tensor, origin) for w, origin in origins.items()}
        self._homes: Homes | None = homes
        self._streamer = streamer
        self._patches = Patches()
        self._parked: list[Storage] = []
        self._parking = Patches()
        self._last_stats: dict[str, Any] | None = None

        if streamer is not None:
            Calls(streamer, self._patches, self._unpark).install(model, division.units)
            # DDP takes parameters on one kind of device only, and its broadcast writes to them all.
            mixed = device != CPU and bool(division.kept)
            spared = [w for s in division.streamed for w in s.weights if mixed or w in loaded]
            self._patches.hide_from_ddp(
                model, {n: w.tensor for w in spared if not w.is_buffer for n in w.names}
            )
        elif device != CPU:
            for method in entry_points(model):
                self._patches.wrap(model, method, self._move_inputs)
        for module in model.modules():
            self._patches.wrap(module, "_apply", partial(self._convert_others, module))
            # Libraries ask a model for its device, and it answers with its first parameter's.
            has_device = isinstance(getattr(type(module), "device", None), property)
            if has_device and streamer is not None and device != CPU:
                self._patches.override_property(module, "device", device)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.remove()

    def stats(self) -> dict[str, Any]:
        """Figures since `offload()`. After `remove()` they are the last ones."""
        if self._last_stats is not None:
            return self._last_stats | {"device_bytes": 0}
        moved = _abi.tg_offload_stats()
        kept, verdict = self._division.kept_bytes, Verdict()
        if self._streamer is not None:
            verdict = self._streamer.offloader.verdict(kept)
            if self._streamer.ever_trained:
                verdict = _with_weights_at_home(verdict, self._division)
            moved = self._streamer.offloader.stats()
        in_memory, spilled = self._check_offloaded().usage()
        return {
            "budget_bytes": self._budget,
            "device_bytes": moved.reserved + (0 if self._parked else kept),
            "peak_device_bytes": moved.peak_reserved + kept,
            "host_bytes": in_memory + moved.pinned,
            "spilled_bytes": spilled,
            "loaded_bytes": moved.loaded,
            "stored_bytes": moved.stored,
            "misses": moved.misses,
            "waited_seconds": moved.waited_seconds,
            **verdict._asdict(),
        }

    def verdict(self) -> str:
        """For what share of the time compute waited, and what budget would remove that wait."""
        return str(self.stats()["verdict"])

    def plan(self) -> dict[str, Any]:
        """What stays and what streams. The order of use is a guess until the second pass."""
        self._check_offloaded()
        division, kept = self._division, self._division.kept_bytes
        plan, resident = self._streamer.offloader.plan() if self._streamer else (_abi.tg_plan(), [])
        return {
            "resident_bytes": kept + plan.resident_bytes,
            "streaming_area_bytes": plan.streaming_area,
            "moved_bytes_per_pass": plan.moved_per_pass,
            "prefetch_depth": plan.prefetch_depth,
            "smallest_budget_bytes": kept + plan.smallest_budget,
            "overlap_budget_bytes": kept + plan.overlap_budget,
            "resident_budget_bytes": kept + plan.resident_budget,
            "kept": [storage.name for storage in division.kept],
            "units": [
                {
                    "name": unit.name,
                    "bytes": sum(division.streamed[n].size for n in unit.storages),
                    "resident": all(resident[n] for n in unit.storages),
                }
                for unit in division.units
            ],
        }

    def park(self) -> None:
        """Gives the device's memory back, until the model is next called."""
        store = self._check_offloaded()
        if self._streamer is not None:
            self._streamer.park()
        if self._parked:
            return
        kept = find_storages([w for storage in self._division.kept for w in storage.weights])
        homes = [store.copy_of(storage.current()) for storage in kept]
        self._parked = kept
        if self._streamer is None:
            for module in self._model.modules():
                for method in entry_points(module):
                    self._parking.wrap(module, method, self._unpark_and_call)
        for storage, home in zip(kept, homes, strict=True):
            move(storage, home)
        if self._device != CPU:
            torch.cuda.empty_cache()

    def remove(self) -> None:
        """Leaves the model as it was found, with its current weights. Repeating it does nothing.

        A model that was built on the meta device comes to the CPU. If it would take more than half
        of the free memory, its weights stay mapped from the disk.
        """
        if self._last_stats is not None:
            return
        if self._streamer is not None:
            self._streamer.settle()
        stats = self.stats()
        self._put_back()
        self._parking.undo()
        self._patches.undo()
        if self._streamer is not None:
            self._streamer.close()
        self._streamer, self._homes, self._last_stats = None, None, stats

    def _put_back(self) -> None:
        """It goes by where the tensors are now, since any may have been replaced."""
        tensors = {key: tensor for key, (tensor, _) in self._origins.items()}
        tensors |= {id(t): t for m in self._model.modules() for _, t, _ in own_tensors(m)}
        sharing: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in tensors.values():
            if tensor.layout is torch.strided and not tensor.is_meta:
                sharing[tensor.untyped_storage()._cdata].append(tensor)
        fits = 2 * sum(storage.size for storage in self._division.streamed) < available_memory()
        for group in sharing.values():
            first = group[0]
            _, origin = self._origins.get(id(first), (first, first.device))
            home = home_of(first)
            was_meta = origin.type == "meta"
            ours = home is not None and home.homes is self._homes and (fits or not was_meta)
            if ours or first.device != (CPU if was_meta else origin):
                number = self._streamer.number_of(first) if self._streamer else None
                memory = copy_out(group, CPU if was_meta else origin)
                if self._streamer is not None and number is not None:
                    self._streamer.memory[number] = memory

    def _check_offloaded(self) -> Homes:
        """Returns the model's homes, which a removed handle no longer keeps open."""
        if self._homes is None:
            raise RuntimeError("the model is no longer offloaded: remove() was called")
        return self._homes

    def _unpark(self) -> None:
        while self._parked:
            copy_out((weight.tensor for weight in self._parked[-1].weights), self._device)
            self._parked.pop()
        self._parking.undo()

    def _unpark_and_call(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._unpark()
        return method(*args, **kwargs)

    def _move_inputs(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        args, kwargs = to_device(self._device, (args, kwargs))
        return method(*args, **kwargs)

    def _convert_others(
        self,
        module: nn.Module,
        method: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """What is behind `.to()` and the like. Only tensors that came later may change."""
        convert, *rest = args or (kwargs.pop("fn"),)
        ours = [t for t in (*module.parameters(), *module.buffers()) if id(t) in self._origins]
        for dtype, dimensions in {(tensor.dtype, tensor.dim()) for tensor in ours}:
            probe = torch.empty((2,) * min(dimensions, 5), dtype=dtype, device=self._device)
            was_shared = probe.is_shared()
            if convert(probe) is not probe or probe.is_shared() != was_shared:
                raise RuntimeError(
                    f"the model is offloaded to {self._device}, so it cannot be moved or "
                    "converted. Do that before offload(), or call remove() on its handle first"
                )
        spared = {id(t): t for tensor in ours for t in (tensor, tensor.grad)}
        return method(lambda t: t if id(t) in spared else convert(t), *rest, **kwargs)
