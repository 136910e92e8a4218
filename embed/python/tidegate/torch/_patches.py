"""Reversible changes to modules. A copy or a pickle of a module has none of them."""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

#: Gets the method that it stands for, and that method's arguments.
Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class _Wrapper:
    __wrapped__: Callable[..., Any]

    def __init__(self, method: Callable[..., Any], around: Around) -> None:
        functools.update_wrapper(self, method, updated=())
        self.around: Around | None = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        # Importing the compiler takes seconds, and until someone has, nothing is being compiled.
        if "torch._dynamo" in sys.modules:
            return _call_uncompiled(self.around, self.__wrapped__, args, kwargs)
        return self.around(self.__wrapped__, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.__wrapped__,),)


@torch._disable_dynamo  # type: ignore[attr-defined]
def _call_uncompiled(around: Around, *arguments: Any) -> Any:
    return around(*arguments)


class _Tensors(dict[str, Tensor | None]):
    """A module's parameters or buffers. Only a lookup by name is changed, not iteration."""

    look_up: Callable[[Tensor], Tensor]
    store: Callable[[Tensor], Tensor]

    def __getitem__(self, name: str) -> Tensor | None:
        tensor = super().__getitem__(name)
        return None if tensor is None else self.look_up(tensor)

    def __setitem__(self, name: str, tensor: Tensor | None) -> None:
        super().__setitem__(name, None if tensor is None else self.store(tensor))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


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
    """Remembers how to undo each change."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()

    def wrap(self, module: nn.Module, method: str, around: Around) -> None:
        attributes = vars(module)
        had_its_own = method in attributes
        attributes[method] = wrapper = _Wrapper(getattr(module, method), around)

        def undo() -> None:
            # If someone has wrapped it in turn, it stays, and does nothing.
            wrapper.around = None
            if attributes.get(method) is wrapper and had_its_own:
                attributes[method] = wrapper.__wrapped__
            elif attributes.get(method) is wrapper:
                del attributes[method]

        self.on_undo(undo)

    def intercept_tensors(
        self,
        module: nn.Module,
        look_up: Callable[[Tensor], Tensor],
        store: Callable[[Tensor], Tensor],
    ) -> None:
        attributes = vars(module)

        def restore(kind: str, original: dict[str, Tensor | None]) -> None:
            original.update(attributes[kind].items())
            attributes[kind] = original

        for kind in ("_parameters", "_buffers"):
            if original := attributes[kind]:
                attributes[kind] = tensors = _Tensors(original)
                tensors.look_up, tensors.store = look_up, store
                original.clear()
                self.on_undo(functools.partial(restore, kind, original))

    def hide_from_ddp(self, model: nn.Module, parameters: dict[str, Tensor]) -> None:
        """Those that are frozen when the model is wrapped."""
        name, attributes = "_ddp_params_and_buffers_to_ignore", vars(model)
        if parameters and name not in attributes:
            attributes[name] = _FrozenNames(parameters)
            self.on_undo(lambda: attributes.pop(name, None))

    def override_property(self, module: nn.Module, name: str, value: object) -> None:
        """An instance cannot, so it gets a subclass that looks like its class."""
        original = type(module)

        def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
            return object.__new__, (original,), self.__getstate__()

        members = {
            name: property(lambda _: value),
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__reduce_ex__": reduce,
        }
        module.__class__ = type(original.__name__, (original,), members)
        self.on_undo(lambda: setattr(module, "__class__", original))
