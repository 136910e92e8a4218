"""Reversible changes to modules. A copy or a pickle of a module has none of them."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from types import MethodType
from typing import Any

from torch import Tensor, nn

Method = Callable[..., Any]
#: Gets the module, the method that it stands for, and that method's arguments.
Around = Callable[[nn.Module, Method, tuple[Any, ...], dict[str, Any]], Any]
_WRAPPER = "_tidegate_wrapper"
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


class _Wrapper:
    """Stands for one method of one module, in that module's attributes."""

    __wrapped__: Method

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        original = getattr(module, name)
        functools.update_wrapper(self, original, updated=())
        self.module, self.name, self.had_its_own = module, name, name in vars(module)
        self.around: Around | None = around
        #: What goes into the attributes. A bound method stays one, for Accelerate to take apart.
        self.installed: Method = self
        if isinstance(original, MethodType) and original.__self__ is module:
            self.installed = MethodType(self._as_function(original.__func__), module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.module, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def _as_function(self, original: Method) -> Method:
        cls = type(self.module)

        @functools.wraps(original)
        def function(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            method = self.__wrapped__
            # A copy of the module gets the same function, and a module's class may be changed.
            if module is not self.module or type(module) is not cls:
                current = original if self.had_its_own else getattr(type(module), self.name)
                method = functools.partial(current, module)
            if self.around is None or module is not self.module:
                return method(*args, **kwargs)
            return self.around(module, method, args, kwargs)

        vars(function)[_WRAPPER] = self
        return function

    def undo(self) -> None:
        """If someone has wrapped it in turn, it stays, and does nothing."""
        self.around = None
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


def is_wrapped(module: nn.Module, method: str) -> bool:
    wrapper = wrapper_behind(vars(module).get(method))
    return wrapper is not None and wrapper.around is not None


class Patches:
    """Wraps methods of modules. Module hooks would not do: an exception skips them."""

    def __init__(self) -> None:
        self._wrappers: dict[tuple[int, str], _Wrapper] = {}

    def wrap_only(self, wanted: Iterable[tuple[nn.Module, str, Around]]) -> None:
        """Wraps those methods that it has not yet, and unwraps all others."""
        by_key = {(id(module), name): (module, name, around) for module, name, around in wanted}
        for module, _, _ in list(by_key.values()):
            for name in ("__getstate__", "_replicate_for_data_parallel"):
                by_key[id(module), name] = module, name, _without_wrappers
        for key in self._wrappers.keys() - by_key.keys():
            self._wrappers[key].undo()
            del self._wrappers[key]
        for key, (module, name, around) in by_key.items():
            if key not in self._wrappers:
                self._wrappers[key] = _Wrapper(module, name, around)
                vars(module)[name] = self._wrappers[key].installed


def hide_from_ddp(model: nn.Module, parameters: dict[str, Tensor]) -> None:
    """Leaves out of DDP's first broadcast those that are frozen when the model is wrapped."""
    if parameters:
        vars(model).setdefault(_DDP_IGNORES, _FrozenNames(parameters))


def show_to_ddp(model: nn.Module) -> None:
    if isinstance(vars(model).get(_DDP_IGNORES), _FrozenNames):
        del vars(model)[_DDP_IGNORES]
