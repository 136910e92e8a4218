"""Makes the code that Inductor has generated work on tensors that move.

Its wrapper is a Python module that calls operators, which are paged like any others, and generated
kernels, which take raw pointers. When a graph first gets a tensor that may move, each kernel in
that module is replaced by one that is launched as an operator. Nothing changes in the code that is
generated or cached, so resident and offloaded models share it.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor

from tidegate._errors import Error
from tidegate.torch import _buffers
from tidegate.torch._calls import as_call_of_owners, table_ids
from tidegate.torch._imports import when_imported
from tidegate.torch._launch import launch
from tidegate.torch._memory import storage_id
from tidegate.torch._pager import is_paged
from tidegate.torch._total import totals

# What Triton's kernels assume of their inputs' addresses. Tidegate's blocks are aligned further.
_ALIGNMENT = 16
# A global of a wrapper module, and an attribute of a graph.
_ADAPTED = "_tidegate_adapted"


class _Thread(threading.local):
    #: The ids of the storages of the inputs that the running graph writes. None if no input moves.
    mutated: set[int] | None = None


_thread = _Thread()
_adapting = threading.Lock()


def _tensors(inputs: Sequence[Any]) -> Iterator[Tensor]:
    return (x for x in inputs if isinstance(x, Tensor) and torch._C._has_storage(x))


def _streams(inputs: Sequence[Any]) -> bool:
    """Whether these inputs cannot be counted on to stay at their addresses."""
    devices = {total.device for total in totals() if total.is_planning}
    return any(is_paged(x) or x.device in devices for x in _tensors(inputs))


def _is_aligned_and_moves(value: Any) -> bool:
    """Asking such a tensor for its address would bring it to the device, and keep it there."""
    if not isinstance(value, Tensor) or not (_buffers.is_in_use() or is_paged(value)):
        return False
    moves = is_paged(value) or _buffers.is_buffer(value.untyped_storage())
    return moves and value.storage_offset() * value.element_size() % _ALIGNMENT == 0


class _Kernel:
    """Stands for a generated kernel. A C++ one is called, and a Triton one has a method run()."""

    def __init__(self, name: str, kernel: Any) -> None:
        self._kernel = kernel
        # Inductor names a kernel after the operators that it has fused.
        self._looks_up = "embedding" in name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.mutated is None:
            return self._kernel(*args, **kwargs)
        tables = table_ids() if self._looks_up else ()
        return launch(self._kernel, args, kwargs, _thread.mutated, tables)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.mutated is None:
            return self._kernel.run(*args, **kwargs)
        return launch(self._kernel.run, args, kwargs, _thread.mutated)


def _is_kernel(value: object) -> bool:
    if isinstance(value, BuiltinFunctionType):
        return value.__name__ == "kernel"
    return callable(getattr(type(value), "run", None))


def _adapt(scope: dict[str, Any]) -> None:
    """Takes the globals of a wrapper module."""
    with _adapting:
        if _ADAPTED in scope:
            return
        scope.update({name: _Kernel(name, x) for name, x in scope.items() if _is_kernel(x)})
        if (realign := scope.get("copy_if_misaligned")) is not None:
            scope["copy_if_misaligned"] = lambda x: x if _is_aligned_and_moves(x) else realign(x)
        scope[_ADAPTED] = True


def _scope_of(graph: Any) -> dict[str, Any] | None:
    """The globals of its wrapper module. Other functions may have been wrapped around that one."""
    pending, seen = [graph.current_callable], set()
    while pending:
        function = pending.pop()
        scope = getattr(function, "__globals__", {})
        if scope.get("key") == graph.cache_key:
            return scope
        seen.add(id(function))
        for cell in getattr(function, "__closure__", None) or ():
            try:
                inner = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
            if callable(inner) and id(inner) not in seen:
                pending.append(inner)
    return None


def _prepare(graph: Any, inputs: Sequence[Any]) -> None:
    scope = _scope_of(graph)
    if scope is not None and "inductor_entry" not in scope:
        _adapt(scope)
        setattr(graph, _ADAPTED, True)
    elif _streams(inputs):
        raise Error(
            "this graph takes offloaded tensors, but does not launch its kernels from Python, so "
            "they cannot be loaded one by one. Compile it without Inductor's cpp_wrapper option"
        )


def _watch_graphs(output_code: Any) -> None:
    call = output_code.CompiledFxGraph.__call__

    def run(graph: Any, inputs: Sequence[Any]) -> Any:
        mutated = None
        if _buffers.is_in_use() or any(map(is_paged, _tensors(inputs))):
            if not hasattr(graph, _ADAPTED):
                _prepare(graph, inputs)
            mutated = set(map(storage_id, _tensors([inputs[i] for i in graph.mutated_input_idxs])))
        outer = _thread.mutated
        try:
            _thread.mutated = mutated
            return call(graph, inputs)
        finally:
            _thread.mutated = outer

    @functools.wraps(call)
    def call_paging(graph: Any, inputs: Sequence[Any]) -> Any:
        if torch._C._current_graph_task_id() != -1:
            return run(graph, inputs)
        # The graph empties the list as it goes, so nothing here may keep its tensors.
        return as_call_of_owners(_tensors(inputs), functools.partial(run, graph, inputs))

    output_code.CompiledFxGraph.__call__ = call_paging


def _skip_alignment_checks(module: Any) -> None:
    """Both functions ask inputs for their addresses, at the start of a graph."""
    copy, remove = module.copy_misaligned_inputs, module.remove_unaligned_input_idxs

    def others(inputs: Sequence[Any], places: Sequence[int]) -> list[int]:
        return [place for place in places if not _is_aligned_and_moves(inputs[place])]

    def copy_misaligned(inputs: Sequence[Any], places: Sequence[int], *rest: Any) -> Any:
        return copy(inputs, others(inputs, places), *rest)

    def remove_unaligned(inputs: Sequence[Any], places: Sequence[int]) -> Sequence[int]:
        asked = others(inputs, places)
        unaligned = set(asked) - set(remove(inputs, asked))
        return [place for place in places if place not in unaligned] if unaligned else places

    module.copy_misaligned_inputs = copy_misaligned
    module.remove_unaligned_input_idxs = remove_unaligned


def _skip_cuda_graphs(trees: Any) -> None:
    """A CUDA graph replays the addresses that it has captured."""
    _skip_alignment_checks(trees)
    run: Callable[..., Any] = trees.CUDAGraphTreeManager._run

    @functools.wraps(run)
    def run_or_skip(manager: Any, inputs: list[Any], function_id: Any) -> Any:
        if not _streams(inputs):
            return run(manager, inputs, function_id)
        warnings.warn(
            "CUDA graphs are skipped while offloaded tensors stream. The compiled kernels are "
            "launched one by one.",
            RuntimeWarning,
            stacklevel=1,
        )
        return manager.ids_to_funcs[function_id].model(inputs)

    trees.CUDAGraphTreeManager._run = run_or_skip


@functools.cache
def watch_inductor() -> None:
    """For the rest of the process. It also serves graphs that have been compiled already."""
    when_imported("torch._inductor.utils", _skip_alignment_checks)
    when_imported("torch._inductor.output_code", _watch_graphs)
    when_imported("torch._inductor.cudagraph_trees", _skip_cuda_graphs)
