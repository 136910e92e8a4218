"""Device copies as autograd sees them: gradients pass through them, and they are never saved."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from tidegate.torch._memory import CPU, Geometry, tag, tag_of
from tidegate.torch._streamer import Loan, Streamer, Watch

_top_hooks: Callable[[bool], Any] = torch._C._autograd._top_saved_tensors_default_hooks


class _Origin(NamedTuple):
    """The tag of a storage that can be made again: a device copy, or a cast of one."""

    streamer: Streamer
    number: int
    unit: int | None
    weight: Tensor
    #: The part of the device copy that was cast, and how.
    cast: tuple[Geometry, dict[str, Any]] | None = None

    def again(self) -> torch.UntypedStorage:
        memory, _ = self.streamer.lend(self.number, self.unit)
        tag(memory, self._replace(cast=None))
        if self.cast is not None:
            geometry, options = self.cast
            memory = torch.ops.aten._to_copy(geometry.over(memory), **options).untyped_storage()
        return memory


class DeviceCopy(Tensor):
    """What `module.weight` is during a call. Operators treat it as a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    weight: Tensor
    #: Has writes through another tensor noticed too.
    watch: Callable[[Tensor], None]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise AttributeError(name)
        return getattr(self.weight, name)

    @property
    def _is_param(self) -> bool:  # type: ignore[override]
        return isinstance(self.weight, torch.nn.Parameter)

    @property
    def grad(self) -> Tensor | None:  # type: ignore[override]
        return self.weight.grad

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        """So that `self.weight += 1` can assign it back."""

    @property
    def requires_grad(self) -> bool:
        return self.weight.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.weight.requires_grad = value

    def requires_grad_(self, requires_grad: bool = True) -> "DeviceCopy":
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        """It has a version counter of its own."""
        with torch.inference_mode(False):
            alias = Geometry.of(self).over(self.untyped_storage())
            self.watch(alias)
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise RuntimeError("an offloaded weight cannot change its shape or dtype in forward")
        self.data.copy_(value.detach())


class _PassGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, streamer: Streamer, copy: list[Tensor]) -> Tensor:
        # In a list, or autograd would take the result for a view of an input.
        ctx.set_materialize_grads(False)
        ctx.streamer = streamer
        return copy[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None, None]:
        ctx.streamer.trained = ctx.streamer.ever_trained = True
        return None if gradient is None else gradient.to(CPU), None, None


def _watch(loan: Loan | None, number: int, weight: Tensor | None, tensor: Tensor) -> None:
    if loan is not None:
        counter = tensor.detach()
        counter.data = counter.new_empty(0)
        loan.watches.append(Watch(number, counter, counter._version, weight))


def device_copy(streamer: Streamer, number: int, unit: int | None, weight: Tensor) -> Tensor:
    """Like the weight it requires a gradient in every mode: some operators choose by that."""
    with torch.inference_mode(False):
        memory, loan = streamer.lend(number, unit)
        tag(memory, _Origin(streamer, number, unit, weight))
        copy = Tensor._make_subclass(DeviceCopy, Geometry.of(weight).over(memory))
        _watch(loan, number, weight, copy)
        copy.weight, copy.watch = weight, partial(_watch, loan, number, None)
        if weight.requires_grad:
            _PassGradient.apply(weight, streamer, [copy])  # type: ignore[no-untyped-call]
        return copy


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _check_unchanged(tensor: Tensor, version: int) -> None:
    """Autograd leaves this to whoever sets hooks."""
    if _version_of(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(tensor.shape)} is at version {tensor._version}; "
            f"expected version {version} instead"
        )


def _unpack_weight(origin: _Origin, geometry: Geometry, version: int) -> Tensor:
    origin.streamer.note_writes()
    _check_unchanged(origin.weight, version)
    if in_backward():
        origin.streamer.sweep_after_backward()
        if torch.is_grad_enabled() and (hooks := _hooks()):
            # With create_graph it is saved again. The engine pops the hooks when this node is done.
            hooks.__enter__()
    return geometry.over(origin.again())


def _unpack_other(tensor: Tensor, version: int) -> Tensor:
    _check_unchanged(tensor, version)
    return tensor


def _pack(outer: Any, tensor: Tensor) -> Callable[[], Tensor]:
    origin = tag_of(tensor)
    if isinstance(origin, _Origin) and (origin.cast is None or tensor._version == 0):
        origin.streamer.note_writes()
        return partial(_unpack_weight, origin, Geometry.of(tensor), _version_of(origin.weight))
    if outer is not None:
        pack, unpack = outer
        return partial(unpack, pack(tensor))
    # Detached, or an operator's result would keep itself alive.
    return partial(_unpack_other, tensor.detach(), _version_of(tensor))


def _unpack(packed: Callable[[], Tensor]) -> Tensor:
    return packed()


def _hooks() -> torch.autograd.graph.saved_tensors_hooks | None:
    """None if they are in force already."""
    outer = _top_hooks(False)
    if outer is not None and outer[1] is _unpack:
        return None
    return torch.autograd.graph.saved_tensors_hooks(partial(_pack, outer), _unpack)


class _CastWatcher(TorchDispatchMode):
    """Under autocast it is a weight's cast that autograd saves."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default:
            origin = tag_of(args[0])
            if isinstance(origin, _Origin) and origin.cast is None:
                cast = Geometry.of(args[0]), kwargs or {}
                tag(result.untyped_storage(), origin._replace(cast=cast))
        return result


def call_without_saving_weights(device: torch.device, call: Callable[[], Any]) -> Any:
    """Other tensors go to the hooks that were in force, such as those of checkpointing."""
    if not torch.is_grad_enabled():
        return call()
    hooks = _hooks()
    needs_watcher = torch.is_autocast_enabled(device.type) and not any(
        isinstance(mode, _CastWatcher) for mode in _get_current_dispatch_mode_stack()
    )
    if not (hooks or needs_watcher):
        return call()
    with contextlib.ExitStack() as stack:
        if hooks:
            stack.enter_context(hooks)
        if needs_watcher:
            stack.enter_context(_CastWatcher())  # type: ignore[no-untyped-call]
        return call()
