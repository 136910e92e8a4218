"""What `.to()`, `.half()`, `.cpu()` and the like do to an offloaded model."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tidegate.torch._calls import Calls
from tidegate.torch._components import roots_of
from tidegate.torch._memory import CPU, storage_id
from tidegate.torch._pager import is_paged, is_unchanged_copy
from tidegate.torch._patches import Around, Method, wrapper_behind
from tidegate.torch._residence import Residence, plain_tensors
from tidegate.torch._survey import tensors_in

Convert = Callable[[Tensor], Tensor]


class _Converter:
    """Tells the modules below the one that was asked that their conversion is taken care of."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self.changed = False

    def __call__(self, tensor: Tensor) -> Tensor:
        result = self._convert(tensor)
        self.changed |= result is not tensor
        return result


class _Thread(threading.local):
    def __init__(self) -> None:
        #: By the address of its storage, each cast that this call has widened, and its original.
        self.widened: dict[int, tuple[Tensor, Tensor]] = {}


def _is_lossless(narrow: torch.dtype, wide: torch.dtype) -> bool:
    if not (narrow.is_floating_point and wide.is_floating_point):
        return False
    a, b = torch.finfo(narrow), torch.finfo(wide)
    return a.max <= b.max and a.eps >= b.eps and a.tiny >= b.tiny


def _dtype_after(convert: Convert, tensor: Tensor) -> torch.dtype:
    return convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device)).dtype


class Conversions:
    def __init__(self, residence: Residence, calls: Calls) -> None:
        self._residence = residence
        self._calls = calls
        self._thread = _Thread()
        calls.on_end = lambda: self._thread.widened.clear()

    def wanted_wrappers(self) -> Iterator[tuple[nn.Module, str, Around]]:
        return ((module, "_apply", self._apply) for module in self._residence.model.modules())

    def _apply(
        self, module: nn.Module, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        convert, *rest = args or (kwargs.pop("fn"),)
        if isinstance(convert, _Converter):
            return method(convert, *rest, **kwargs)
        residence, in_call = self._residence, self._calls.in_call
        parks = self._moves_to_the_cpu(convert)

        def in_place(tensor: Tensor) -> Tensor:
            return tensor.to(_dtype_after(convert, tensor)) if parks else convert(tensor)

        step = self._convert_in_call if in_call else self._convert_and_send_home
        converter = _Converter(lambda tensor: step(in_place, tensor))
        result = method(converter, *rest, **kwargs)
        if converter.changed and residence.pages and not in_call:
            residence.update()
        if parks and module in roots_of(residence.model) and not in_call:
            residence.park()
        return result

    def _moves_to_the_cpu(self, convert: Convert) -> bool:
        """From a GPU. It raises for what cannot be done."""
        device = self._residence.device
        probe = torch.empty(1, device=device)
        was_shared, target = probe.is_shared(), convert(probe).device
        if target.type == "cuda" and target != device:
            what = f"moved to {target}"
        elif probe.is_shared() != was_shared:
            what = "put in shared memory"
        else:
            return target == CPU != device
        raise RuntimeError(
            f"the model is offloaded to {device}, so it cannot be {what}. Call remove() on its "
            "handle first"
        )

    def _convert_and_send_home(self, convert: Convert, tensor: Tensor) -> Tensor:
        """So that the converted model is never whole on the device."""
        result = convert(tensor)
        with plain_tensors():
            before = [part for _, part in tensors_in(tensor)]
            if result is not tensor and any(map(is_paged, before)):
                old = set(map(storage_id, before))
                for _, part in tensors_in(result):
                    if storage_id(part) not in old:
                        self._residence.send_home(part)
        return result

    def _convert_in_call(self, convert: Convert, tensor: Tensor) -> Tensor:
        """Layerwise casting widens a weight for each call, and narrows it again afterwards.

        The paged original has those very values, so it takes the narrowed copy's place.
        """
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:
            return convert(tensor)
        widened = self._thread.widened
        if storage_id(tensor) in widened:
            cast, original = widened.pop(storage_id(tensor))
            narrows_again = _dtype_after(convert, tensor) == original.dtype
            if narrows_again and tensor.is_set_to(cast) and is_unchanged_copy(tensor):
                return original
        result = convert(tensor)
        if is_paged(tensor) and result is not tensor and _is_lossless(tensor.dtype, result.dtype):
            widened[storage_id(result)] = result.data, tensor.data
        return result


def residence_of(module: nn.Module) -> Residence | None:
    """None unless the module is a part of an offloaded model."""
    wrapper = wrapper_behind(vars(module).get("_apply"))
    conversions = getattr(wrapper and wrapper.around, "__self__", None)
    return conversions._residence if isinstance(conversions, Conversions) else None
