"""Keeps Tidegate's own Python code out of what Dynamo compiles.

Under torch.compile, Dynamo is offered each Python frame that starts. A frame that it takes becomes
a graph with guards of its own, or an error under `fullgraph=True`. The documented way out,
torch.compiler.disable, imports the compiler, and breaks the graph of any code that calls it.
"""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The calling thread's frame handler. It is None unless the thread is under torch.compile.
current_handler: Callable[[], object] = eval_frame.get_eval_frame_callback
#: Sets that, and returns the one before.
set_handler: Callable[[Any], object] = eval_frame.set_eval_frame


def _skipping(function: _Function, callees: Any) -> _Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def passed_over(function: _Function) -> _Function:
    """Dynamo starts no graph at this function, but does at what it calls."""
    return _skipping(function, eval_frame._FrameAction.DEFAULT)


def never_compiled(function: _Function) -> _Function:
    """Dynamo starts no graph at this function, nor at anything that it calls."""
    return _skipping(function, eval_frame._FrameAction.SKIP)


def is_compiled(function: object) -> bool:
    """Whether it is a result of torch.compile, or wraps one."""
    is_disabled = getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "_torchdynamo_orig_callable") and not is_disabled


def is_tracing() -> bool:
    """Whether the calling thread runs on fake tensors, as under torch.export."""
    if not torch.compiler.is_compiling():
        return False
    # That flag is the whole process's, and is also set while another thread compiles.
    return torch.compiler.is_exporting() or torch._guards.TracingContext.try_get() is not None


class _Thread(threading.local):
    #: Whether the program has autocast's cache on, and a model's call has turned it off.
    cache_is_suspended = False


_thread = _Thread()


def without_autocast_cache(call: Callable[[], Any]) -> Any:
    """Dynamo guards on that setting, so compiled code inside the call gets the program's own."""
    if not torch.is_autocast_cache_enabled():
        return call()
    before = _thread.cache_is_suspended
    try:
        _thread.cache_is_suspended = True
        torch.set_autocast_cache_enabled(False)
        return call()
    finally:
        _thread.cache_is_suspended = before
        torch.set_autocast_cache_enabled(True)


class Resumed:
    """Calls a method as torch.compile would have, had Tidegate's code not come between them."""

    def __init__(self, method: Callable[..., Any], handler: object) -> None:
        self.__wrapped__, self._handler = method, handler

    @passed_over
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        resumes_cache = _thread.cache_is_suspended
        outer = current_handler()
        try:
            if resumes_cache:
                _thread.cache_is_suspended = False
                torch.set_autocast_cache_enabled(True)
            set_handler(self._handler)
            return self.__wrapped__(*args, **kwargs)
        finally:
            set_handler(outer)
            if resumes_cache:
                _thread.cache_is_suspended = True
                torch.set_autocast_cache_enabled(False)
