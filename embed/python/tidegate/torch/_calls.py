"""What happens around each call of an offloaded model, or of one of its modules."""

import abc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import nn

from tidegate.torch._frames import is_tracing
from tidegate.torch._inputs import call_on
from tidegate.torch._memory import storage_id
from tidegate.torch._patches import Around, Method, is_stock
from tidegate.torch._residence import Residence
from tidegate.torch._survey import Storage, entry_points


class ThreadState(threading.local):
    in_call = False


def may_use_raw_pointers(module: nn.Module) -> bool:
    """PyTorch's own layers use only operators, but for the RNNs' check of their weights' layout."""
    return not is_stock(module) or isinstance(module, nn.RNNBase)


def _is_table(storage: Storage) -> bool:
    return all(isinstance(owner, nn.Embedding) for w in storage.weights for owner in w.owners)


class Calls(abc.ABC):
    def __init__(self, residence: Residence) -> None:
        self._residence = residence
        self._thread = ThreadState()
        #: On a GPU, by the id of each module that may use raw pointers, what is exposed to it.
        self._exposed: dict[int, list[Storage]] = {}
        #: The ids of the model's storages, and of those that only nn.Embedding modules have.
        self._storage_ids: frozenset[int] = frozenset()
        self._table_ids: frozenset[int] = frozenset()
        #: Called at the end of each call from outside.
        self.on_end: Callable[[], None] = lambda: None

    @property
    def in_call(self) -> bool:
        """Whether the calling thread is."""
        return self._thread.in_call

    def wanted_wrappers(self) -> Iterator[tuple[nn.Module, str, Around]]:
        """To be asked each time that the weights have been placed."""
        global _all
        modules, self._exposed = self._modules_to_wrap()
        storages = list(self._storages())
        self._storage_ids = frozenset(storage.memory._cdata for storage in storages)
        self._table_ids = frozenset(s.memory._cdata for s in storages if _is_table(s))
        with _all_lock:
            _all = (*(r for r in _all if r() not in (None, self)), weakref.ref(self))
        return ((module, name, self._call) for module in modules for name in entry_points(module))

    def forget(self) -> None:
        """Lets go of the model's storages."""
        self._exposed, self._storage_ids, self._table_ids = {}, frozenset(), frozenset()

    def _call(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._thread.in_call and id(module) not in self._exposed:
            return method(*args, **kwargs)
        if is_tracing():
            return method(*args, **kwargs)
        exposing = partial(self._call_exposing, module)
        if self._thread.in_call or self._is_inherited():
            return exposing(method, *args, **kwargs)
        call = partial(call_on, self._residence.device, method, args, kwargs, exposing)
        return self._call_from_outside(id(module), self._in_turn(module, method, call))

    def _in_turn(self, module: nn.Module, method: Method, call: Method) -> Method:
        """A subclass may put something around a module's call from outside."""
        return call

    def _as_call(self, call: Callable[[], Any]) -> Any:
        try:
            self._thread.in_call = True
            return call()
        finally:
            self._thread.in_call = False
            self.on_end()

    @abc.abstractmethod
    def _modules_to_wrap(self) -> tuple[list[nn.Module], dict[int, list[Storage]]]:
        """With the new value of `_exposed`."""

    @abc.abstractmethod
    def _storages(self) -> Iterable[Storage]:
        """The model's, unless none of them can move."""

    @abc.abstractmethod
    def _is_inherited(self) -> bool:
        """Whether this is a forked child, in which nothing moves."""

    @abc.abstractmethod
    def _call_exposing(
        self, module: nn.Module, method: Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        """A C++ kernel that is no operator can then read the module's own weights."""

    @abc.abstractmethod
    def _call_from_outside(self, callee: int, call: Callable[[], Any]) -> Any:
        """`callee` tells the parts of the model apart. For a module it is that one's id."""


# It is replaced and never changed, so it can be read with no lock.
_all: tuple[weakref.ref[Calls], ...] = ()
_all_lock = threading.Lock()


def table_ids() -> set[int]:
    """The ids of the storages of all offloaded models' embedding tables, but for tied ones."""
    return {table for r in _all if (calls := r()) is not None for table in calls._table_ids}


def as_call_of_owners(inputs: Iterable[Any], run: Callable[[], Any]) -> Any:
    """Runs a graph as a call of each model whose weights it takes, unless it is inside one.

    That is so when the program has compiled a function that calls a model. `inputs` are tensors
    with storages, and are looked at only if some model is not being called.
    """
    idle = [c for r in _all if (c := r()) is not None and c._storage_ids and not c.in_call]
    storages = list(map(storage_id, inputs)) if idle else []
    for calls in idle:
        first = next(filter(calls._storage_ids.__contains__, storages), None)
        if first is not None and not calls._is_inherited():
            run = partial(calls._call_from_outside, first, run)
    return run()
