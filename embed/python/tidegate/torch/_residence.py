"""Keeps a model's weights in their places, however the model changes."""

import abc
import contextlib
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tidegate.torch._components import Components
from tidegate.torch._fingerprint import Fingerprint
from tidegate.torch._mapped_files import extent_of
from tidegate.torch._memory import CPU, Geometry, point
from tidegate.torch._pager import Kind, Pager, is_paged, kind_of
from tidegate.torch._raw_pointers import is_exported
from tidegate.torch._survey import Storage, Weight, find_weights


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Whatever modes the caller is in, and whatever a weight's class overrides."""
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction():
        yield


def is_mapped(weight: Weight) -> bool:
    """Whether from_pretrained() has left it in a file."""
    with plain_tensors():
        return extent_of(weight.tensor.untyped_storage()) is not None


def _is_in_functional_call() -> bool:
    """That lends the model someone else's tensors, for one call."""
    code = torch.nn.utils.stateless._functional_call.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def _move_with_its_class(module: nn.Module, device: torch.device) -> None:
    """Only a quantised weight's own class knows how to move it."""
    nn.Module._apply(module, lambda tensor: tensor.to(device), recurse=False)


class Residence(abc.ABC):
    """Thread-safe, but the model must not change while another thread calls it."""

    def __init__(self, model: nn.Module, weights: list[Weight], device: torch.device) -> None:
        self.model = model
        self.device = device
        self.parked = False
        #: Called each time that the weights have been placed.
        self.on_change: Callable[[], None] = lambda: None
        self._lock = threading.RLock()
        #: By name. A weight that comes later counts as from where the first was.
        self._origins = {name: w.tensor.device for w in weights for name in w.names}
        #: Whether the model came from the meta device or from a loader, and so may not fit.
        self._never_in_memory = any(w.tensor.is_meta or is_mapped(w) for w in weights)
        #: The way from the model to its handle.
        self.handle: Any = None
        #: None if the model has to be surveyed again.
        self._fingerprint: Fingerprint | None = None

    @property
    @abc.abstractmethod
    def pages(self) -> bool:
        """Whether any weight may be at home."""

    @abc.abstractmethod
    def update(self) -> None:
        """Surveys the model, and places what is new."""

    @abc.abstractmethod
    def send_home(self, tensor: Tensor) -> None:
        """For a weight's new value, until the next update decides where it lives."""

    @abc.abstractmethod
    def park(self) -> None:
        """Gives the weights' device memory back."""

    @abc.abstractmethod
    def put_back(self) -> None:
        """Makes the weights ordinary tensors, on the devices where they were found."""

    def extend(self, components: Components) -> None:
        """Puts these models, of which the present ones are some, under the same budget."""
        with self._lock:
            before, origins = self.model, self._origins
            with plain_tensors():
                known = {id(w.tensor): origins.get(w.names[0]) for w in find_weights(before)}
                self._origins = {
                    name: known.get(id(w.tensor)) or w.tensor.device
                    for w in find_weights(components)
                    for name in w.names
                }
            self.model = components
            try:
                self.update()
            except BaseException:
                self.model, self._origins = before, origins
                raise

    def refresh(self) -> None:
        """Before a call: takes in what has changed, and ends parking."""
        with self._lock:
            if (self.parked or self._is_outdated()) and not _is_in_functional_call():
                self.update()

    def _is_outdated(self) -> bool:
        return self._fingerprint is None or not self._fingerprint.matches(self.device)

    def _survey(self) -> list[Weight]:
        """The model's weights, once the quantised ones have come to the device."""
        with plain_tensors():
            weights = find_weights(self.model)
        for weight in weights:
            if weight.tensor.is_meta and hasattr(weight.owners[0], "_hf_hook"):
                raise ValueError(
                    f'Accelerate has taken "{weight.names[0]}" from a model that is already '
                    "offloaded. Use one of the two"
                )
        if not self._bring_quantised(weights, self.pages):
            return weights
        with plain_tensors():
            return find_weights(self.model)

    def _return_quantised(self, weights: list[Weight]) -> None:
        for weight in weights:
            if weight.is_part and weight.tensor.device != self._origin_of(weight):
                _move_with_its_class(weight.owners[0], self._origin_of(weight))

    def _origin_of(self, weight: Weight) -> torch.device:
        first = next(iter(self._origins.values()), self.device)
        origin = self._origins.get(weight.names[0], first)
        return CPU if origin.type == "meta" else origin

    def _can_take(self, storage: Storage, pager: Pager | None = None) -> bool:
        memory = storage.memory
        if memory.device.type == "meta" or kind_of(memory, pager) == Kind.FOREIGN_WEIGHT:
            return False
        return not (memory.device == CPU == self.device and memory.is_shared())

    def _must_stay(self, storage: Storage) -> bool:
        """Moving it would free nothing, and whoever else holds it would no longer share it."""
        memory = storage.memory
        cannot_follow = not storage.is_whole or (is_exported(memory) and not is_paged(memory))
        return memory.device == self.device and cannot_follow and storage.is_held_elsewhere()

    def _bring_quantised(self, weights: list[Weight], send_home: bool) -> bool:
        """Moves those that are on another device, a module at a time. Returns whether any was."""
        modules = {
            id(weight.owners[0]): weight.owners[0]
            for weight in weights
            if weight.is_part and not weight.tensor.is_meta and weight.tensor.device != self.device
        }
        for module in modules.values():
            _move_with_its_class(module, self.device)
            with plain_tensors():
                for weight in find_weights(module) if send_home else ():
                    self.send_home(weight.tensor)
        return bool(modules)

    @staticmethod
    def _move_if_empty(tensor: Tensor, device: torch.device) -> None:
        if tensor.numel() == 0 and tensor.device != device:
            point(tensor, Geometry.of(tensor), torch.empty(0, device=device).untyped_storage())
