"""Under a total on the CPU, sums each gradient's squares as soon as autograd has made it.

It is on the device then. By the optimizer's step it may be on the disk, and would be read once for
the norm and once more for the update.
"""

import weakref
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from tidegate.torch._buffers import version_of
from tidegate.torch._gradients import GradientHook
from tidegate.torch._memory import CPU, Geometry
from tidegate.torch._raw_pointers import storage_of
from tidegate.torch._total import total_of


class _Contents(NamedTuple):
    version: tuple[int, int]
    geometry: Geometry


def _contents_of(gradient: Tensor | None) -> _Contents | None:
    if gradient is None or (storage := storage_of(gradient)) is None:
        return None
    version = version_of(storage)
    return None if version is None else _Contents(version, Geometry.of(gradient))


class EarlyNorms(GradientHook):
    """It does nothing once its optimizer has died."""

    def __init__(self, optimizer: object, sum_squares: Callable[[Tensor], float]) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._sum_squares = sum_squares
        #: By the id of the parameter.
        self._sums: dict[int, tuple[_Contents, float]] = {}

    def __call__(self, parameter: Tensor) -> None:
        if self._optimizer() is not None and (contents := _contents_of(parameter.grad)):
            self._sums[id(parameter)] = contents, self._sum_squares(parameter)

    def take(self, parameters: list[Tensor]) -> dict[int, float]:
        """By id, the sums of those whose gradients are unchanged. It watches all from now on."""
        sums, self._sums = self._sums, {}
        if (total := total_of(CPU)) is None or not total.is_planning:
            return {}
        for parameter in parameters:
            if parameter.is_cpu and parameter.requires_grad:
                self.install(parameter)
        known = ((id(p), _contents_of(p.grad)) for p in parameters if id(p) in sums)
        return {key: sums[key][1] for key, contents in known if contents == sums[key][0]}
