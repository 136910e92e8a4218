"""Reversible changes to modules. A copy or a pickle of a module has none of them.

Dynamo must compile the graphs that it would without them, under the same guards. So a wrapper
that it traces is just the method, and one that really runs keeps its own work out of Dynamo's
sight. Dynamo also guards that the modules inside a graph have no `forward` among their attributes.
Their wrappers move to the attribute that `Module.compile()` uses, which it does not look at.
"""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tidegate.torch._frames import Resumed, current_handler, is_compiled, passed_over, set_handler

Method = Callable[..., Any]
#: Gets the module, the method that it stands for, and that method's arguments.
Around = Callable[[nn.Module, Method, tuple[Any, ...], dict[str, Any]], Any]
_Wanted = tuple[nn.Module, str, Around]
_WRAPPER = "_tidegate_wrapper"
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
# If this attribute is set, calling a module calls it in place of the method `_call_impl`.
_CALL = "_compiled_call_impl"


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is PyTorch's own."""
    return type(module).forward.__module__.startswith("torch.nn.")


class _Wrapper:
    """Stands for one method of one module, in that module's attributes."""

    __wrapped__: Method

    def __init__(self, patches: "Patches", module: nn.Module, name: str, around: Around) -> None:
        self.had_its_own = vars(module).get(name) is not None
        self._method_name = "_call_impl" if name == _CALL and not self.had_its_own else name
        original = getattr(module, self._method_name)
        functools.update_wrapper(self, original, updated=())
        self.module, self.name, self.is_compiled = module, name, is_compiled(original)
        #: Both are None once it has been undone.
        self.patches: Patches | None = patches
        self.around: Around | None = around
        #: What goes into the attributes. A bound method stays one, for Accelerate to take apart.
        self.installed: Method = self
        if isinstance(original, MethodType) and original.__self__ is module:
            self.installed = MethodType(self._as_function(original.__func__), module)

    @passed_over
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.run(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def _as_function(self, original: Method) -> Method:
        cls = type(self.module)

        @passed_over
        @functools.wraps(original)
        def function(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            method = self.__wrapped__
            # A copy of the module gets the same function, and a module's class may be changed.
            if module is not self.module or type(module) is not cls:
                current = original if self.had_its_own else getattr(type(module), self._method_name)
                method = MethodType(current, module)
            if module is not self.module:
                return method(*args, **kwargs)
            return self.run(method, args, kwargs)

        vars(function)[_WRAPPER] = self
        return function

    @passed_over
    def run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        around, handler = self.around, current_handler()
        if handler is None and not self.is_compiled:
            if around is None:
                return method(*args, **kwargs)
            return around(self.module, method, args, kwargs)
        try:
            set_handler(None)
            # The other methods get Tidegate's own functions as arguments.
            if self.name == _CALL or not self.name.startswith("_"):
                method = self._under_the_compiler(method, handler)
            if around is None:
                return method(*args, **kwargs)
            return around(self.module, method, args, kwargs)
        finally:
            set_handler(handler)

    def _under_the_compiler(self, method: Method, handler: object) -> Method:
        if self.patches is not None:
            self.patches.note_compiled(self.module)
        was_given_to_compile = is_compiled(vars(self.module).get(self.name))
        if was_given_to_compile and not self.is_compiled and is_stock(self.module):
            # Dynamo starts no graph in PyTorch's own code, so torch.compile would have done this.
            from torch._dynamo.external_utils import wrap_inline

            method = wrap_inline(method)
        return Resumed(method, handler)

    def undo(self) -> None:
        """If someone has wrapped it in turn, it stays, and does nothing."""
        self.patches = self.around = None
        self.remove_from(vars(self.module))

    def remove_from(self, attributes: dict[str, Any]) -> None:
        if attributes.get(self.name) is self.installed and self.had_its_own:
            attributes[self.name] = self.__wrapped__
        elif attributes.get(self.name) is self.installed:
            del attributes[self.name]


def wrapper_behind(value: object) -> _Wrapper | None:
    wrapper = getattr(value, _WRAPPER, None) if isinstance(value, MethodType) else value
    return wrapper if isinstance(wrapper, _Wrapper) and wrapper.installed is value else None


def _without_wrappers(
    module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A shallow copy would otherwise call the original module."""
    copy = method(*args, **kwargs)
    attributes = vars(copy) if isinstance(copy, nn.Module) else copy
    if isinstance(attributes, dict) and attributes is not vars(module):
        for wrapper in filter(None, map(wrapper_behind, list(attributes.values()))):
            wrapper.remove_from(attributes)
    return copy


class _FrozenNames:
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self._parameters = parameters

    def __iter__(self) -> Iterator[str]:
        return (name for name, tensor in self._parameters.items() if not tensor.requires_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _has_been_compiled(module: nn.Module) -> bool:
    for value in filter(None, map(vars(module).get, ("forward", _CALL))):
        wrapper = wrapper_behind(value)
        if is_compiled(value) if wrapper is None else wrapper.is_compiled:
            return True
    return False


def _has_plain_call(module: nn.Module) -> bool:
    """Dynamo goes straight to such a module's `forward`. It traces the whole call of others."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    hooks += module._backward_pre_hooks, module._backward_hooks  # type: ignore[assignment]
    return type(module).__call__ is nn.Module.__call__ and not any(hooks)


class Patches:
    """Wraps methods of modules. Module hooks would not do: an exception skips them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._wrappers: dict[tuple[int, str], _Wrapper] = {}
        self._wanted: list[_Wanted] = []
        #: By the id of each module at which a graph starts, whether its own call is in that graph.
        self._compiled: dict[int, bool] = {}

    @staticmethod
    def of(module: nn.Module) -> "Patches | None":
        """Those of the offloaded model that has this module."""
        wrapper = wrapper_behind(vars(module).get("_apply"))
        return None if wrapper is None else wrapper.patches

    def wrap_only(self, wanted: Iterable[_Wanted]) -> None:
        """Wraps those methods that it has not yet, and unwraps all others."""
        with self._lock:
            self._wanted = list(wanted)
            self._update()

    def note_compiled(self, module: nn.Module, with_its_call: bool = False) -> None:
        """Says that Dynamo traces the module's code, and so the calls of all modules inside it."""
        if not (module._modules or with_its_call):
            return
        if id(module) not in self._compiled or with_its_call > self._compiled[id(module)]:
            with self._lock:
                self._compiled[id(module)] = with_its_call
                self._update()

    def change_call(self, module: nn.Module, change: Callable[[], None]) -> None:
        """For `Module.compile()`, which would overwrite a wrapper."""
        with self._lock:
            if (wrapper := self._wrappers.pop((id(module), _CALL), None)) is not None:
                wrapper.undo()
            try:
                change()
            finally:
                self._update()

    def call_around(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Runs `method` as a call of the module, for a graph that has that whole call inside it."""
        arounds = (a for m, name, a in self._wanted if m is module and name == "forward")
        around = next(arounds, None)
        return method(*args, **kwargs) if around is None else around(module, method, args, kwargs)

    def _traced(self) -> set[int]:
        """The ids of the modules whose calls are inside a graph."""
        modules = {id(module): module for module, _, _ in self._wanted}
        self._compiled = {key: own for key, own in self._compiled.items() if key in modules}
        traced = {key for key, with_its_call in self._compiled.items() if with_its_call}
        for key, module in modules.items():
            if key in self._compiled or _has_been_compiled(module):
                self._compiled.setdefault(key, False)
                traced.update(id(inner) for inner in module.modules() if inner is not module)
        return traced

    def _update(self) -> None:
        traced, by_key = self._traced(), {}
        for module, name, around in self._wanted:
            if name != "forward" or id(module) not in traced:
                by_key[id(module), name] = module, name, around
            # A leaf must stay wrapped, for the kernels that it runs after a graph break.
            elif _has_plain_call(module) or not module._modules:
                by_key[id(module), _CALL] = module, _CALL, around
        for module, _, _ in list(by_key.values()):
            for name in ("__getstate__", "_replicate_for_data_parallel"):
                by_key[id(module), name] = module, name, _without_wrappers
        for key in self._wrappers.keys() - by_key.keys():
            self._wrappers.pop(key).undo()
        for key, (module, name, around) in by_key.items():
            if key not in self._wrappers:
                self._wrappers[key] = _Wrapper(self, module, name, around)
                vars(module)[name] = self._wrappers[key].installed


def hide_from_ddp(model: nn.Module, parameters: dict[str, Tensor]) -> None:
    """Leaves out of DDP's first broadcast those that are frozen when the model is wrapped."""
    if parameters:
        vars(model).setdefault(_DDP_IGNORES, _FrozenNames(parameters))


def show_to_ddp(model: nn.Module) -> None:
    if isinstance(vars(model).get(_DDP_IGNORES), _FrozenNames):
        del vars(model)[_DDP_IGNORES]
