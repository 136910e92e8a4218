"""What happens around each call of a model that has a budget, or of one of its modules."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from tidegate.torch import _raw_pointers
from tidegate.torch._budget_residence import BudgetResidence
from tidegate.torch._calls import Calls, ThreadState, may_use_raw_pointers
from tidegate.torch._components import Components
from tidegate.torch._frames import without_autocast_cache
from tidegate.torch._memory import CPU
from tidegate.torch._patches import Method, is_stock
from tidegate.torch._survey import Storage, entry_points
from tidegate.torch._turns import Turns

_HALVES = {"encode": "encoder", "decode": "decoder"}
# Of any model.
_any = ThreadState()


def _inner_layers(module: nn.Module) -> Iterator[nn.Module]:
    """PyTorch's own layers that this module's code calls. They are most of a model's calls.

    If one is called from outside all the same, its weights are paged as for any other operator.
    """
    if not is_stock(module):
        yield from (m for m in module.children() if is_stock(m) and not m._modules)


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or if that is a container which cannot be called, the modules in it."""
    if entry_points(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


class BudgetCalls(Calls):
    _residence: BudgetResidence

    def __init__(self, residence: BudgetResidence) -> None:
        super().__init__(residence)
        #: The parts that have been called from outside in this pass.
        self._callees: set[int] = set()
        self._turns = Turns(residence)

    def _in_turn(self, module: nn.Module, method: Method, call: Method) -> Method:
        if not isinstance(self._residence.model, Components):
            return call
        # An autoencoder's decode() leaves its encoder alone.
        half = module._modules.get(_HALVES.get(getattr(method, "__name__", ""), ""))
        return partial(self._turns.take, module if half is None else half, call)

    def _modules_to_wrap(self) -> tuple[list[nn.Module], dict[int, list[Storage]]]:
        """Where nothing streams, only the model itself is wrapped."""
        residence = self._residence
        modules = list(_outermost(residence.model))
        if residence.division.streamed:
            modules = list(residence.model.modules())
            if residence.device == CPU:
                inner = {id(layer) for module in modules for layer in _inner_layers(module)}
                modules = [module for module in modules if id(module) not in inner]
        exposed: dict[int, list[Storage]] = {}
        if residence.device != CPU and residence.pager is not None:
            exposed = {id(m): [] for m in modules if may_use_raw_pointers(m)}
            for unit in residence.division.units:
                leader = unit.modules[0]
                # A module that calls others would hold its own weights for all that time.
                is_leaf = next(leader.children(), None) is None or len(unit.modules) > 1
                if is_leaf and id(leader) in exposed:
                    exposed[id(leader)] = [residence.division.streamed[n] for n in unit.storages]
        return modules, exposed

    def _storages(self) -> Iterable[Storage]:
        residence = self._residence
        return residence.division.kept + residence.division.streamed if residence.pages else ()

    def _is_inherited(self) -> bool:
        pager = self._residence.pager
        return pager is not None and pager.inherited

    def _call_exposing(
        self, module: nn.Module, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        storages = self._exposed.get(id(module))
        if storages is None:
            return method(*args, **kwargs)
        written = [s.memory for s in storages if s.is_small_buffer and module.training]
        read = [storage.memory for storage in storages]
        return _raw_pointers.call_exposing(written, read, partial(method, *args, **kwargs))

    def _call_from_outside(self, callee: int, call: Callable[[], Any]) -> Any:
        residence = self._residence
        if not residence.pages:
            residence.refresh()
            if not residence.pages:
                return call()
        if torch._C._current_graph_task_id() != -1:
            # Checkpointing runs it again.
            return self._as_call(call)

        # A pass lasts until a part that was called in it is called again, from outside.
        ends_pass = callee in self._callees
        if ends_pass:
            self._callees.clear()
        if callee == id(residence.model) or residence.parked or not self._callees:
            residence.refresh()
        self._callees.add(callee)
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

    def _as_call(self, call: Callable[[], Any]) -> Any:
        if self._residence.device != CPU:
            call = partial(_raw_pointers.call_exposing, (), (), call)
        # With no gradients the cache changes no result, and would hold a cast of every weight.
        if not torch.is_grad_enabled():
            call = partial(without_autocast_cache, call)
        return super()._as_call(call)
