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
        self.around: Around | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.module, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.__wrapped__,),)

    def undo(self) -> None:
        """If someone has wrapped it in turn, it stays, and does nothing."""
        self.around, attributes = None, vars(self.module)
        if attributes.get(self.name) is self and self.had_its_own:
            attributes[self.name] = self.__wrapped__
        elif attributes.get(self.name) is self:
            del attributes[self.name]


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
