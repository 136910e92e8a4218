"""What happens around each call of a model that has a budget, or of one of its modules."""

import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from tidegate.torch import _raw_pointers
from tidegate.torch._budget_residence import BudgetResidence
from tidegate.torch._inputs import call_on
from tidegate.torch._memory import CPU
from tidegate.torch._patches import Around, Method
from tidegate.torch._survey import Storage, entry_points


class _Thread(threading.local):
    in_call = False


# Of any model.
_any = _Thread()


@torch._disable_dynamo  # type: ignore[attr-defined]
def _call_disabled(function: Method, *arguments: Any) -> Any:
    return function(*arguments)


def uncompiled(function: Method, *arguments: Any) -> Any:
    # Importing the compiler takes seconds, and until someone has, nothing is being compiled.
    loaded = "torch._dynamo" in sys.modules
    return _call_disabled(function, *arguments) if loaded else function(*arguments)


def _is_stock(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("torch.nn.")


def _inner_layers(module: nn.Module) -> Iterator[nn.Module]:
    """PyTorch's own layers that this module's code calls. They are most of a model's calls.

    If one is called from outside all the same, its weights are paged as for any other operator.
    """
    if not _is_stock(module):
        yield from (m for m in module.children() if _is_stock(m) and not m._modules)


def may_use_raw_pointers(module: nn.Module) -> bool:
    """PyTorch's own layers use only operators, but for the RNNs' check of their weights' layout."""
    return not _is_stock(module) or isinstance(module, nn.RNNBase)


class Calls:
    def __init__(self, residence: BudgetResidence) -> None:
        self._residence = residence
        self._thread = _Thread()
        #: The modules that have been called from outside in this pass.
        self._callees: set[int] = set()
        #: On a GPU, by the id of each module that may use raw pointers, what is exposed to it.
        self._exposed: dict[int, list[Storage]] = {}
        #: Called at the end of each call from outside.
        self.on_end: Callable[[], None] = lambda: None

    @property
    def in_call(self) -> bool:
        """Whether the calling thread is."""
        return self._thread.in_call

    def wanted_wrappers(self) -> Iterator[tuple[nn.Module, str, Around]]:
        """Where nothing streams, only the model itself is wrapped."""
        residence = self._residence
        modules = [residence.model]
        if residence.division.streamed:
            modules = list(residence.model.modules())
            if residence.device == CPU:
                inner = {id(layer) for module in modules for layer in _inner_layers(module)}
                modules = [module for module in modules if id(module) not in inner]
        if residence.device != CPU and residence.pager is not None:
            exposed: dict[int, list[Storage]] = {
                id(m): [] for m in modules if may_use_raw_pointers(m)
            }
            for unit in residence.division.units:
                leader = unit.modules[0]
                # A module that calls others would hold its own weights for all that time.
                is_leaf = next(leader.children(), None) is None or len(unit.modules) > 1
                if is_leaf and id(leader) in exposed:
                    exposed[id(leader)] = [residence.division.streamed[n] for n in unit.storages]
            self._exposed = exposed
        return ((module, name, self._call) for module in modules for name in entry_points(module))

    def forget(self) -> None:
        """Lets go of the model's storages."""
        self._exposed = {}

    def _call(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._thread.in_call and not is_compiling():
            if id(module) in self._exposed:
                return self._call_exposing(module, method, *args, **kwargs)
            return method(*args, **kwargs)
        residence = self._residence
        if not residence.pages:
            if not is_compiling():
                uncompiled(residence.refresh)
            if not residence.pages:
                return call_on(residence.device, method, args, kwargs)
        return uncompiled(self._call_eagerly, module, method, args, kwargs)

    def _call_exposing(
        self, module: nn.Module, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        storages = self._exposed.get(id(module))
        if storages is None:
            return method(*args, **kwargs)
        written = [s.memory for s in storages if s.is_small_buffer and module.training]
        read = [storage.memory for storage in storages]
        return _raw_pointers.call_exposing(written, read, partial(method, *args, **kwargs))

    def _call_eagerly(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        residence, exposing = self._residence, partial(self._call_exposing, module)
        if self._thread.in_call or (residence.pager is not None and residence.pager.inherited):
            return exposing(method, *args, **kwargs)
        call = partial(call_on, residence.device, method, args, kwargs, exposing)
        if torch._C._current_graph_task_id() != -1:
            # Checkpointing runs it again.
            return self._as_call(call)

        # A pass lasts until a module that was called in it is called again, from outside.
        ends_pass = id(module) in self._callees
        if ends_pass:
            self._callees.clear()
        if module is residence.model or residence.parked or not self._callees:
            residence.refresh()
        self._callees.add(id(module))
        pager, nested = residence.pager, _any.in_call
        if pager is None:
            return call()
        try:
            _any.in_call = True
            pager.begin_call(ends_pass)
            result = self._as_call(call)
        finally:
            _any.in_call = nested
            if shortfall := pager.end_call(nested):
                raise residence.division.refusal(residence.policy.budget, shortfall)
        return result

    def _as_call(self, call: Method) -> Any:
        caches = torch.is_autocast_cache_enabled()
        try:
            self._thread.in_call = True
            # With no gradients the cache changes no result, and would hold a cast of every weight.
            torch.set_autocast_cache_enabled(caches and torch.is_grad_enabled())
            if self._residence.device == CPU:
                return call()
            return _raw_pointers.call_exposing((), (), call)
        finally:
            self._thread.in_call = False
            torch.set_autocast_cache_enabled(caches)
            self.on_end()
