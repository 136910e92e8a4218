"""Runs a kernel that takes raw pointers as if it were an operator.

The pager and the total then treat it as they do any other: they lease or pin its tensors for that
one launch, learn its place in the order of use, and load ahead for it.
"""

import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from tidegate.torch import _buffers
from tidegate.torch._exposures import Exposures
from tidegate.torch._pager import Kind, kind_of


class _Thread(threading.local):
    #: Takes the operator's tensors, and runs the kernel that is being launched on them.
    run: Callable[[list[Tensor]], None]
    #: Those tensors, while it runs.
    operands: Sequence[Tensor] = ()


_thread = _Thread()


def _run_kernel(written: list[Tensor], read: list[Tensor]) -> None:
    outer = _thread.operands
    try:
        _thread.operands = operands = written + read
        _thread.run(operands)
    finally:
        _thread.operands = outer


# It is defined before any pager is opened, since that is when operators are intercepted.
_library = torch.library.Library("tidegate", "FRAGMENT")
_library.define("compiled_kernel(Tensor(a!)[] written, Tensor[] read) -> ()")
_library.impl("compiled_kernel", _run_kernel, "CompositeExplicitAutograd")
_operator = torch.ops.tidegate.compiled_kernel.default
# The call starts at the pager's key, below autograd, autocast and the program's dispatch modes.
_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect).add(torch._C.DispatchKey.CPU)


def is_operand(tensor: Tensor) -> bool:
    """Whether it is pinned for the kernel that the calling thread is launching."""
    return any(tensor is operand for operand in _thread.operands)


def launch(
    kernel: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mutated: Container[int],
    tables: Container[int] = (),
) -> Any:
    """Calls the kernel. `mutated` has the ids of the storages of the weights that it may write.

    Any other tensor may be an output, so it counts as written. A total assumes that by itself.
    `tables` has the ids of storages of which the kernel reads only some rows. On the CPU it reads
    those from their homes, so they need no room in the budget.
    """
    values = [*args, *kwargs.values()]
    written: list[int] = []
    read: list[int] = []
    at_home: list[UntypedStorage] = []
    needs_operator = _buffers.is_in_use()
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            storage = value.untyped_storage()
            kind = kind_of(storage)
            needs_operator |= kind != Kind.ORDINARY
            if kind == Kind.SCRATCH or storage._cdata in mutated:
                written.append(place)
            elif kind != Kind.ORDINARY and value.is_cpu and storage._cdata in tables:
                at_home.append(storage)
            else:
                read.append(place)
    if not needs_operator:
        return kernel(*args, **kwargs)
    results = []

    def run(operands: list[Tensor]) -> None:
        given = values.copy()
        for place, operand in zip(written + read, operands, strict=True):
            given[place] = operand
        keywords = dict(zip(kwargs, given[len(args) :], strict=True))
        results.append(kernel(*given[: len(args)], **keywords))

    try:
        _thread.run = run
        with torch._C._AutoDispatchBelowAutograd(), Exposures() as exposures:
            if at_home:
                exposures.add((), at_home)
            _operator.redispatch(_KEYS, [values[p] for p in written], [values[p] for p in read])
    finally:
        vars(_thread).pop("run", None)
    return results[0]
