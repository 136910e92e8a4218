"""Learns which modules of an offloaded model are compiled, before Dynamo looks at them.

Mostly a module's wrapper finds that out when it is entered. These are the cases that pass it by.
"""

import functools
from typing import Any

from torch import nn

from tidegate.torch._frames import Resumed, current_handler, passed_over, set_handler
from tidegate.torch._imports import when_imported
from tidegate.torch._patches import Patches, is_stock


def _note_compiled(module: nn.Module) -> Patches | None:
    """For torch.compile(module). Dynamo traces the whole call if `forward` is PyTorch's own."""
    if (patches := Patches.of(module)) is not None:
        patches.note_compiled(module, with_its_call=is_stock(module))
    return patches


def _watch_optimized_modules(eval_frame: Any) -> None:
    cls = eval_frame.OptimizedModule
    initialize, call = cls._initialize, cls.__call__

    @functools.wraps(initialize)
    def noting_initialize(optimized: Any) -> None:
        _note_compiled(optimized._orig_mod)
        initialize(optimized)

    @passed_over
    @functools.wraps(call)
    def noting_call(optimized: Any, /, *args: Any, **kwargs: Any) -> Any:
        handler = current_handler()
        try:
            set_handler(None)
            module, method = optimized._orig_mod, Resumed(call.__get__(optimized), handler)
            if (patches := _note_compiled(module)) is not None and is_stock(module):
                return patches.call_around(module, method, args, kwargs)
            return method(*args, **kwargs)
        finally:
            set_handler(handler)

    cls._initialize, cls.__call__ = noting_initialize, noting_call


@functools.cache
def watch_dynamo() -> None:
    """For the rest of the process."""
    compile_in_place = nn.Module.compile

    @functools.wraps(compile_in_place)
    def noting_compile(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        change = functools.partial(compile_in_place, module, *args, **kwargs)
        if (patches := Patches.of(module)) is None:
            change()
        else:
            patches.change_call(module, change)

    nn.Module.compile = noting_compile  # type: ignore[assignment]
    when_imported("torch._dynamo.eval_frame", _watch_optimized_modules)
