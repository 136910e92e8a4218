"""Reversible changes to modules. A copy or a pickle of a module has none of them."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

Method = Callable[..., Any]
#: Gets the module, the method that it stands for, and that method's arguments.
Around = Callable[[nn.Module, Method, tuple[Any, ...], dict[str, Any]], Any]
_DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"


class _Wrapper:
    __wrapped__: Method

    def __init__(self, module: nn.Module, name: str, around: Around) -> None:
        functools.update_wrapper(self, getattr(module, name), updated=())
        self.module, self.name, self.had_its_own = module, name, name in vars(module)
        self.original_class = type(module)
        self.around: Around | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # The module's class may have been changed since.
        module, method = self.module, self.__wrapped__
        if not self.had_its_own and type(module) is not self.original_class:
            method = getattr(type(module), self.name).__get__(module)
        if self.around is None:
            return method(*args, **kwargs)
        return self.around(module, method, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def undo(self) -> None:
        """If someone has wrapped it in turn, it stays, and does nothing."""
        self.around = None
        self.remove_from(vars(self.module))

    def remove_from(self, attributes: dict[str, Any]) -> None:
        if attributes.get(self.name) is self and self.had_its_own:
            attributes[self.name] = self.__wrapped__
        elif attributes.get(self.name) is self:
            del attributes[self.name]


def _without_wrappers(
    module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A shallow copy would otherwise call the original module."""
    copy = method(*args, **kwargs)
    attributes = vars(copy) if isinstance(copy, nn.Module) else copy
    for wrapper in list(attributes.values()) if isinstance(attributes, dict) else ():
        if isinstance(wrapper, _Wrapper) and attributes is not vars(module):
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
    wrapper = vars(module).get(method)
    return isinstance(wrapper, _Wrapper) and wrapper.around is not None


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
                vars(module)[name] = self._wrappers[key]


def hide_from_ddp(model: nn.Module, parameters: dict[str, Tensor]) -> None:
    """Leaves out of DDP's first broadcast those that are frozen when the model is wrapped."""
    if parameters:
        vars(model).setdefault(_DDP_IGNORES, _FrozenNames(parameters))


def show_to_ddp(model: nn.Module) -> None:
    if isinstance(vars(model).get(_DDP_IGNORES), _FrozenNames):
        del vars(model)[_DDP_IGNORES]
