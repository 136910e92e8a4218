"""An offloaded model, from the moment that its weights are in place until they are put back."""

import abc
from itertools import chain
from types import TracebackType
from typing import Any

import torch
from torch import nn

from tidegate import _c
from tidegate._tracer import Traced
from tidegate.torch._calls import Calls
from tidegate.torch._components import models_in, roots_of
from tidegate.torch._conversion import Conversions, residence_of
from tidegate.torch._dynamo import watch_dynamo
from tidegate.torch._inductor import watch_inductor
from tidegate.torch._options import Options
from tidegate.torch._patches import Patches, show_to_ddp
from tidegate.torch._residence import Residence


def _is_stateless(module: nn.Module) -> bool:
    """Such a module, as an activation function is, may belong to other models too."""
    return not (module._parameters or module._buffers or module._modules)


class Handle(Traced, abc.ABC):
    """What `offload()` returns. The model stays offloaded without it.

    As a context manager it calls `remove()` at the end.
    """

    #: Those of the call that made it.
    _options: Options

    def __init__(self, residence: Residence, calls: Calls, tracer: _c.Handle | None) -> None:
        super().__init__(tracer)
        watch_dynamo()
        watch_inductor()
        self._residence = residence
        self._patches = patches = Patches()
        self._calls = calls
        conversions = Conversions(residence, calls)
        residence.on_change = lambda: patches.wrap_only(
            wrapper
            for wrapper in chain(calls.wanted_wrappers(), conversions.wanted_wrappers())
            if wrapper[0] is residence.model or not _is_stateless(wrapper[0])
        )
        self._last_stats: dict[str, Any] | None = None
        self._removed = False
        residence.handle = self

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
        return self._stats()

    @abc.abstractmethod
    def _stats(self) -> dict[str, Any]: ...

    def verdict(self) -> str:
        """For what share of the time compute waited, and what budget would remove that wait."""
        return str(self.stats()["verdict"])

    def plan(self) -> dict[str, Any]:
        """What stays and what streams. The order of use is a guess until the second pass."""
        residence = self._check_offloaded()
        if not residence.parked:
            residence.refresh()
        return self._plan()

    @abc.abstractmethod
    def _plan(self) -> dict[str, Any]: ...

    def park(self) -> None:
        """Gives the device's memory back, until the model is next called."""
        if self._calls.in_call:
            raise RuntimeError("the model cannot be parked while it is being called")
        self._check_offloaded().park()

    def remove(self) -> None:
        """Leaves the model as it was found, with its current weights. Repeating it does nothing.

        A model that was built on the meta device comes to the CPU. If it would take more than half
        of the free memory, its weights stay mapped from the disk.
        """
        if self._removed:
            return
        if self._residence.pages and self._residence.device.type == "cuda":
            # The verdict leaves out work that is still queued.
            torch.cuda.synchronize(self._residence.device)
        self._last_stats = self.stats()
        self._residence.put_back()
        self._patches.wrap_only(())
        self._calls.forget()
        for root in roots_of(self._residence.model):
            show_to_ddp(root)
        self._residence.handle = None
        self._removed = True

    def _check_offloaded(self) -> Residence:
        if self._last_stats is not None:
            raise RuntimeError("the model is no longer offloaded: remove() was called")
        return self._residence


def handles_in(model: nn.Module) -> list[Handle]:
    """Those of the module, and of the modules in it."""
    residences = filter(None, map(residence_of, model.modules()))
    return list(dict.fromkeys(residence.handle for residence in residences))


def handle_of(model: object) -> Handle:
    """The handle of an offloaded model or pipeline, of a part of one, or of a wrapper around one.

    Raises:
        ValueError: It is not offloaded, or its parts have several handles.
    """
    handles = {handle for _, part in models_in(model) for handle in handles_in(part)}
    if not handles:
        raise ValueError(f"this {type(model).__name__} is not offloaded")
    if len(handles) > 1:
        raise ValueError(
            f"parts of this {type(model).__name__} were offloaded apart, and have {len(handles)} "
            "handles. Ask for the handle of one part"
        )
    return handles.pop()
